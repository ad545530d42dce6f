//! Tests of the NBD handshake, and of the limit on clients.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::client::*;
use crate::Server;
use crate::nbd::handshake;
use crate::nbd::negotiated::Negotiated;
use crate::nbd::options::ExportInfo;
use crate::nbd::peers::MAX_CLIENTS;
use crate::nbd::socket::Socket;
use crate::test_export::{SIZE, empty_export};

const ERROR: u32 = 1 << 31;

#[test]
fn options_are_answered_and_a_refused_option_keeps_the_connection() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let mut client = listener.dial();
    client.greet();
    assert_eq!(client.option(3, &[])[0], (2, b"\0\0\0\x04disk".into()));
    for (number, data, verdict) in [
        (3, &b"x"[..], ERROR | 3),
        (5, b"", ERROR | 1),
        (999, b"anything", ERROR | 1),
        (6, b"\0\0\0\x04disk\0\0", ACK),
        (7, b"\0\0\0\x05other\0\0", ERROR | 6),
        (7, b"\xff\xff\xff\xffdisk\0\0", ERROR | 3),
        (7, b"\0\0\0\0\0\x01", ERROR | 3),
        (10, SELECT_ALLOCATION, ERROR | 3),
    ] {
        assert_eq!(client.verdict(number, data), verdict, "option {number}");
    }
    assert_eq!(client.option(9, &[0; 8])[0].1, b"\0\0\0\0base:allocation");
    let facts = client.option(7, DEFAULT_EXPORT);
    assert_eq!(facts[0].1[2..10], SIZE.to_be_bytes());
    assert_eq!(client.call(READ, 0, 3), [0; 3]);
}

#[test]
fn opt_export_name_selects_the_export() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    for (flags, padding) in [(1, 124), (3, 0)] {
        let mut client = listener.dial();
        client.bytes(18);
        client.send(&[&[0, 0, 0, flags], &option(1, b"disk")[..]].concat());
        assert_eq!(client.bytes(10 + padding)[..8], SIZE.to_be_bytes());
        assert_eq!(client.call(READ, 0, 3), [0; 3]);
    }
}

#[test]
fn an_abort_or_a_fatal_handshake_error_closes_the_connection() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    for (bytes, answered) in [
        (option(1, b"other"), false),
        (option(2, b""), true),
        (b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff".into(), true),
        (b"GET / HTTP/1.1\r\n\r\n".into(), false),
    ] {
        let mut client = listener.dial();
        client.greet();
        client.send(&bytes);
        assert_eq!(!client.await_hang_up().is_empty(), answered);
    }
}

#[test]
fn a_silent_client_runs_out_of_time() {
    let (_client, socket) = UnixStream::pair().unwrap();
    let socket = Socket::new(socket.into()).unwrap();
    let export_info = ExportInfo {
        name: "disk".into(),
        size: SIZE,
    };
    let limit = Duration::from_millis(20);
    assert!(handshake::negotiate(&socket, &export_info, Negotiated::default(), limit).is_err());
}

#[test]
fn one_client_too_many_is_turned_away_and_all_others_are_served() {
    let listener = Listener::new(empty_export());
    let server = listener.serve(Vec::new());
    let mut clients: Vec<_> = (0..MAX_CLIENTS)
        .map(|n| listener.connect(n % 2 == 0))
        .collect();
    assert_eq!(listener.dial().await_hang_up(), b"");
    assert_eq!(server.clients(), MAX_CLIENTS);
    // Most of these clients get no large buffer, which tests the small ones.
    for (number, client) in clients.iter_mut().enumerate() {
        let data = crate::test_export::noise(number as u64, 70_000);
        client.write(77, &data);
        assert!(client.call(READ, 77, 70_000) == data);
    }
}
