//! Tests of handing connected clients from one server to the next.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::client::*;
use crate::test_export::{SIZE, empty_export, full_export, noise};

#[test]
fn sessions_keep_their_state_in_the_documented_bits() {
    let listener = Listener::new(empty_export());
    let server = listener.serve(Vec::new());
    let (mut structured, mut simple) = (listener.connect(true), listener.connect(false));
    let (mut greeted, mut haggling) = (listener.dial(), listener.dial());
    greeted.bytes(18);
    haggling.greet();
    haggling.verdict(8, &[]);

    let sessions = server.stop();
    let mut states: Vec<_> = sessions.iter().map(|session| session.state).collect();
    states.sort();
    assert_eq!(states, [0b00001, 0b00111, 0b01110, 0b11111]);

    let early = simple.ask_to_write(0, b"between");
    let _server = listener.serve(sessions);
    simple.success(early);
    greeted.send(&[0, 0, 0, 1]);
    greeted.go(false);
    haggling.go(false);
    for client in [&mut structured, &mut simple, &mut greeted, &mut haggling] {
        assert_eq!(client.call(READ, 0, 7), b"between");
    }
    assert_eq!(structured.call(STATUS, 0, 7).len(), 8);
}

#[test]
fn a_session_with_unknown_bits_is_hung_up_on() {
    let listener = Listener::new(empty_export());
    let server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    let mut sessions = server.stop();
    sessions[0].state |= 1 << 5;
    let _server = listener.serve(sessions);
    assert_eq!(client.await_hang_up(), b"");
}

#[test]
fn busy_clients_see_no_error_across_handovers() {
    let listener = Listener::new(empty_export());
    let mut server = listener.serve(Vec::new());
    let clients = [listener.connect(true), listener.connect(false)];
    let done = AtomicBool::new(false);
    let work = |mut client: Client, base: u64| {
        let mut random = fastrand::Rng::with_seed(base);
        while !done.load(SeqCst) {
            let data = noise(random.u64(..), random.usize(1..400_000));
            let parts = data.chunks(random.usize(5000..300_000));
            let mut offset = base;
            for part in parts.clone() {
                client.ask_to_write(offset, part);
                offset += part.len() as u64;
            }
            parts.for_each(|_| assert_eq!(client.reply().1.error, 0));
            assert!(client.call(READ, base, data.len() as u32) == data);
        }
    };
    let handed_over = thread::scope(|scope| {
        for (client, base) in clients.into_iter().zip([3, 1 << 20]) {
            scope.spawn(move || work(client, base));
        }
        let mut handed_over = 0;
        for round in 0..200 {
            thread::sleep(std::time::Duration::from_micros(round * 20));
            let sessions = server.stop();
            handed_over += sessions.len();
            server = listener.serve(sessions);
        }
        done.store(true, SeqCst);
        (handed_over, server)
    });
    assert_eq!(handed_over.0, 400);
}

#[test]
fn stuck_clients_are_dropped_and_the_others_handed_over() {
    let listener = Listener::new(empty_export());
    let server = listener.serve(Vec::new());
    let [mut silent, mut deaf, mut good] = [true; 3].map(|structured| listener.connect(structured));
    silent.ask(WRITE, 0, 8 << 20);
    // This is more than the socket can buffer, so the server must have begun the request.
    silent.send(&vec![0; 7 << 20]);
    deaf.ask(READ, 0, 32 << 20);
    deaf.bytes(1);
    let sessions = server.stop();
    assert_eq!(sessions.len(), 1);
    silent.await_hang_up();
    deaf.await_hang_up();
    let _server = listener.serve(sessions);
    assert_eq!(good.call(READ, 0, 1), [0]);
}

#[test]
fn a_write_on_the_blocking_queue_is_answered_before_the_handover() {
    let (export, gate) = full_export();
    let listener = Listener::new(export);
    let server = listener.serve(Vec::new());
    let mut client = listener.connect(true);
    let cookie = client.ask_to_write(SIZE / 2, &noise(1, 100_000));
    gate.await_write();
    let stopping = thread::spawn(move || server.stop());
    thread::sleep(std::time::Duration::from_millis(50));
    assert!(!stopping.is_finished());
    gate.open(false);
    assert_eq!(stopping.join().unwrap().len(), 1);
    assert_eq!(client.reply().0, cookie);
}
