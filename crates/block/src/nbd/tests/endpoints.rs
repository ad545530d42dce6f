//! Tests of parsing an export's address, and of listening on it.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::nbd::Endpoint;

fn refusal(endpoint: &Endpoint) -> String {
    format!("{:#}", endpoint.listen().unwrap_err())
}

#[test]
fn paths_and_addresses_are_told_apart() {
    let here = std::env::current_dir().unwrap();
    for (text, endpoint) in [
        ("/run/a:1", Endpoint::Unix("/run/a:1".into())),
        ("./a:1", Endpoint::Unix(here.join("a:1"))),
        ("disk.sock", Endpoint::Unix(here.join("disk.sock"))),
        ("localhost:0", Endpoint::Tcp("localhost".into(), 0)),
        ("[::1]:10809", Endpoint::Tcp("::1".into(), 10809)),
    ] {
        assert_eq!(Endpoint::parse(text), Ok(endpoint));
    }
    for (text, advice) in [
        ("", "name a file"),
        ("/run/", "name a file"),
        ("10809", "127.0.0.1:10809"),
        (":10809", "name the host"),
        ("::1:10809", "[::1]:10809"),
        ("[::1]", "[::1]:10809"),
        ("localhost:65536", "0 to 65535"),
        ("nbd://localhost:1", "not a URI"),
        (&"/long".repeat(22), "too long"),
    ] {
        let message = Endpoint::parse(text).unwrap_err();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_unix_socket_is_private_and_replaces_only_an_abandoned_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a b&c");
    let endpoint = Endpoint::Unix(path.clone());
    let first = endpoint.listen().unwrap();
    assert!(first.uri.ends_with("/a%20b%26c"), "{}", first.uri);
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(refusal(&endpoint).contains("in use"));

    let abandoned = directory.path().join("abandoned");
    let kind = rustix::fs::FileType::Socket;
    rustix::fs::mknodat(rustix::fs::CWD, &abandoned, kind, 0o600.into(), 0).unwrap();
    let link = directory.path().join("link");
    symlink(&abandoned, &link).unwrap();
    assert!(refusal(&Endpoint::Unix(link)).contains("not a socket"));
    Endpoint::Unix(abandoned).listen().unwrap();

    let file = directory.path().join("file");
    fs::write(&file, "precious").unwrap();
    assert!(refusal(&Endpoint::Unix(file.clone())).contains("not a socket"));
    assert_eq!(fs::read(file).unwrap(), b"precious");
    let orphan = Endpoint::Unix(directory.path().join("none/s"));
    assert!(refusal(&orphan).contains("does not exist"));
}

#[test]
fn port_zero_names_the_port_it_got_and_a_taken_port_is_refused() {
    let listening = Endpoint::parse("127.0.0.1:0").unwrap().listen().unwrap();
    assert_eq!((&listening.path, &listening.warning), (&None, &None));
    let address = listening.uri.strip_prefix("nbd://").unwrap();
    TcpStream::connect(address).unwrap();
    assert!(refusal(&Endpoint::parse(address).unwrap()).contains("in use"));
}
