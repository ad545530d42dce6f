//! Tests of NBD requests: errors, ordering, stalled clients and allocations.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use denseram_linux::counting::allocations;

use super::client::*;
use crate::nbd::connection::ClientConnection;
use crate::nbd::negotiated::Negotiated;
use crate::nbd::shared::ServerResources;
use crate::nbd::socket::Socket;
use crate::nbd::thread::ConnectionThread;
use crate::test_export::{SIZE, empty_export, full_export, noise};
use crate::{Export, Server};

const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

#[test]
fn a_bad_request_gets_its_error_and_the_connection_goes_on() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    for structured in [false, true] {
        let mut client = listener.connect(structured);
        client.write(SIZE - 4, b"kept");
        for (flags, command, offset, length, error) in [
            (0, READ, SIZE - 1, 2, EINVAL),
            (0, READ, u64::MAX, 2, EINVAL),
            (0, READ, 0, 0, EINVAL),
            (0, READ, 0, u32::MAX, EINVAL),
            (4, READ, 0, 1, EINVAL),
            (0, WRITE, SIZE - 4, 300_000, ENOSPC),
            (0, WRITE, 0, (64 << 20) + 1, EINVAL),
            (2, WRITE, SIZE - 4, 4, EINVAL),
            (0, ZERO, SIZE - 4, 5, ENOSPC),
            (0, TRIM, SIZE - 4, 5, EINVAL),
            (0, FLUSH, 0, 1, EINVAL),
            (0, STATUS, SIZE, 1, EINVAL),
            (0, 99, 0, 1, EINVAL),
        ] {
            let (cookie, header) = client.prepare(flags, command, offset, length);
            client.send(&header);
            if command == WRITE {
                client.send(&vec![7; length as usize]);
            }
            assert_eq!(
                client.reply(),
                (
                    cookie,
                    ReceivedReply {
                        error,
                        data: Vec::new()
                    }
                )
            );
            assert_eq!(client.call(READ, SIZE - 4, 4), b"kept");
        }
    }
}

#[test]
fn block_status_tells_data_from_holes() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    client.write(8192, &noise(1, 4096));
    let extents = [8192u32, 3, 4096, 0, 100, 3].map(u32::to_be_bytes).concat();
    assert_eq!(client.call(STATUS, 0, 12388), extents);
    let (cookie, only_one) = client.prepare(8, STATUS, 0, 12388);
    client.send(&only_one);
    assert_eq!(client.success(cookie), extents[..8]);

    let mut plain = listener.connect(false);
    plain.ask(STATUS, 0, 1);
    assert_eq!(plain.reply().1.error, EINVAL);
}

#[test]
fn requests_before_a_disconnect_are_answered() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    let cookie = client.ask_to_write(5, &noise(1, 1 << 20));
    client.ask(DISCONNECT, 0, 0);
    client.success(cookie);
    assert_eq!(client.await_hang_up(), b"");
    assert!(listener.connect(false).call(READ, 5, 1 << 20) == noise(1, 1 << 20));
}

#[test]
fn clients_that_stall_hold_up_nobody() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let stall = |number| {
        let mut client = listener.connect(number % 2 == 0);
        if number % 3 == 0 {
            client.ask(WRITE, 0, 1 << 20);
            client.send(&[1; 5000]);
        } else {
            client.ask(READ, 0, 32 << 20);
        }
        client
    };
    let _stalled: Vec<_> = (0..24).map(stall).collect();
    let mut client = listener.connect(true);
    client.write(1 << 20, &noise(1, 1 << 20));
    assert!(client.call(READ, 1 << 20, 1 << 20) == noise(1, 1 << 20));
}

#[test]
fn a_write_that_waits_for_room_delays_no_read_on_its_connection() {
    let (export, gate) = full_export();
    let listener = Listener::new(export);
    let _server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    let write = client.ask_to_write(SIZE / 2, &noise(9, 300_000));
    gate.await_write();
    assert!(client.call(READ, 4096, 4096) == noise(1, 4096));
    client.call(TRIM, 0, SIZE as u32 / 2);
    gate.open(true);
    client.success(write);
    assert!(client.call(READ, SIZE / 2, 300_000) == noise(9, 300_000));
}

#[test]
fn a_write_that_gets_no_room_fails_once() {
    let (export, gate) = full_export();
    gate.open(false);
    let listener = Listener::new(export);
    let _server = listener.serve(Vec::new());
    let mut client = listener.connect(false);
    let cookie = client.ask_to_write(SIZE / 2, &noise(9, 4 << 20));
    assert_eq!(
        client.reply(),
        (
            cookie,
            ReceivedReply {
                error: ENOSPC,
                data: Vec::new()
            }
        )
    );
    assert!(client.call(READ, 4096, 4096) == noise(1, 4096));
}

/// Returns how many allocations a connection's first thread makes while it serves `script`. Helper threads
/// run the same code.
fn allocations_during(export: Export, state: u64, script: fn(&mut Client)) -> u64 {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let socket = Arc::new(Socket::new(ours.into()).unwrap());
    let shared = Arc::new(ServerResources::new(export, "disk").unwrap());
    let connection =
        ClientConnection::new(socket, shared, Negotiated::from_state(state).unwrap()).unwrap();
    let mut thread = ConnectionThread::new().unwrap();
    let client = thread::spawn(move || script(&mut Client::new(theirs)));
    let before = allocations();
    connection.lead(&mut thread);
    let count = allocations() - before;
    client.join().unwrap();
    count
}

#[test]
fn serving_allocates_nothing() {
    for state in [0b00011, 0b11011] {
        let count = allocations_during(empty_export(), state, |client| {
            for length in [1, 4096, 100_000, 3 << 20] {
                client.write(9, &noise(1, length as usize));
                for command in [READ, STATUS, ZERO, TRIM, FLUSH, 99] {
                    client.ask(command, 9, length);
                    client.reply();
                }
            }
        });
        assert_eq!(count, 0);
    }
}

#[test]
fn the_blocking_queue_allocates_nothing() {
    let (export, gate) = full_export();
    gate.open(false);
    let count = allocations_during(export, 0b11011, |client| {
        client.ask_to_write(SIZE / 2, &noise(1, 8 << 20));
        assert_eq!(client.reply().1.error, ENOSPC);
    });
    assert_eq!(count, 0);
    gate.assert_blocking_queue_never_allocated();
}

#[test]
fn a_page_is_written_in_one_step_however_its_bytes_arrive() {
    let export = empty_export();
    let mut handle = export.store.handle().unwrap();
    let listener = Listener::new(export);
    let _server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    client.ask(WRITE, 0, 8192);
    client.send(&[1; 6000]);
    client.socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(client.await_hang_up(), b"");
    let mut pages = [9; 8192];
    handle.read(0, &mut pages).unwrap();
    assert!(pages == [[1; 4096], [0; 4096]].as_flattened());
}

#[test]
fn a_write_of_a_dead_connection_never_lands_after_a_newer_one() {
    for connects_early in [false, true] {
        let (export, gate) = full_export();
        let listener = Listener::new(export);
        let server = listener.serve(Vec::new());
        let early = connects_early.then(|| listener.connect(true));
        let mut dead = listener.connect(true);
        dead.ask_to_write(SIZE / 2, &noise(1, 100_000));
        gate.await_write();
        drop(dead);

        let mut client = early.unwrap_or_else(|| listener.connect(true));
        client.call(TRIM, 0, SIZE as u32 / 2);
        client.write(SIZE / 2, &noise(2, 100_000));
        gate.open(true);
        while server.clients() > 1 {
            thread::yield_now();
        }
        assert!(client.call(READ, SIZE / 2, 100_000) == noise(2, 100_000));
    }
}

#[test]
fn writes_before_a_disconnect_land_even_if_nobody_awaits_them() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let mut reader = listener.connect(true);
    for seed in 0..50 {
        let mut writer = listener.connect(true);
        writer.ask_to_write(0, &noise(seed, 100_000));
        writer.ask(DISCONNECT, 0, 0);
        drop(writer);
        assert!(reader.call(READ, 0, 100_000) == noise(seed, 100_000));
    }
}
