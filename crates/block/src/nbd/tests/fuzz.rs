//! Fuzz tests of the NBD server. A failure prints its random seed.

use std::collections::HashMap;
use std::io::Write;
use std::net::Shutdown;
use std::thread;

use fastrand::Rng;

use super::client::*;
use crate::nbd::negotiated::{HandshakePhase, Negotiated};
use crate::nbd::options::{Answer, ExportInfo};
use crate::test_export::{SIZE, empty_export, noise};

fn mutate(random: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..random.usize(..4) {
        let at = random.usize(..=bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.u8(..)),
            _ if at == bytes.len() => {}
            2 => drop(bytes.remove(at)),
            3 | 4 => bytes[at] = 0xFF,
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
}

#[test]
fn any_option_gets_well_formed_replies_of_which_only_the_last_is_final() {
    let export_info = ExportInfo {
        name: "disk".into(),
        size: SIZE,
    };
    let samples = [
        b"",
        DEFAULT_EXPORT,
        SELECT_ALLOCATION,
        b"\0\0\0\x04disk\0\x02\0\x01\0\x03",
    ];
    for seed in 0..100_000 {
        let mut random = Rng::with_seed(seed);
        let mut data = random.choice(samples).unwrap().to_vec();
        mutate(&mut random, &mut data);
        let mut negotiated = Negotiated::from_state(2 | random.u64(..8) << 2).unwrap();
        let number = random.u32(2..13);
        let answer = Answer::new(&export_info, &mut negotiated, number, Some(&data));

        let (mut rest, mut kinds) = (&answer.bytes[..], Vec::new());
        while !rest.is_empty() {
            let word = |at: usize| u32::from_be_bytes(rest[at..at + 4].try_into().unwrap());
            assert_eq!(word(8), number, "seed {seed}");
            kinds.push(word(12));
            rest = &rest[20 + word(16) as usize..];
        }
        let last = kinds.pop().unwrap();
        assert!(
            last == ACK || last >> 31 == 1 && kinds.is_empty(),
            "seed {seed}"
        );
        assert!(
            kinds.iter().all(|kind| (2..=4).contains(kind)),
            "seed {seed}"
        );
        assert_eq!(
            negotiated.phase == HandshakePhase::Requests,
            number == 7 && last == ACK,
            "seed {seed}"
        );
    }
}

#[test]
fn mangled_conversations_end_and_harm_no_other_client() {
    let listener = Listener::new(empty_export());
    let server = listener.serve(Vec::new());
    let mut bystander = listener.connect(true);
    bystander.write(SIZE - 8, b"standing");
    let script = [
        vec![0, 0, 0, 3],
        option(8, &[]),
        option(10, SELECT_ALLOCATION),
        option(7, DEFAULT_EXPORT),
        [header(0, WRITE, 1, 100, 9), vec![1; 9]].concat(),
        header(0, READ, 2, 0, 5000),
        header(0, STATUS, 3, 0, 9000),
        header(0, ZERO, 4, 1, 9000),
        header(0, FLUSH, 5, 0, 0),
    ];
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let mut messages = script.clone();
        mutate(&mut random, &mut messages[seed as usize % script.len()]);
        let mut client = listener.dial();
        // The server may hang up before the end.
        let _ = client.socket.write_all(&messages.concat());
        let _ = client.socket.shutdown(Shutdown::Write);
        client.await_hang_up();
        assert_eq!(
            bystander.call(READ, SIZE - 8, 8),
            b"standing",
            "seed {seed}"
        );
    }
    // A client thread that had panicked would still be on the list of peers.
    let resources = server.resources();
    assert_eq!(server.stop().len(), 1);
    assert!(resources.peers.sockets.lock().unwrap().is_empty());
}

#[test]
fn pipelined_requests_in_any_fragments_agree_with_a_byte_array() {
    let listener = Listener::new(empty_export());
    let _server = listener.serve(Vec::new());
    let mut model = vec![0; 4 << 20];
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let mut client = listener.connect(seed % 2 == 0);
        let (mut stream, mut expected) = (Vec::new(), HashMap::new());
        // Requests in flight together may run in any order, so they do not overlap.
        let mut offset = random.usize(..5000);
        loop {
            let scale = random.choice([30, 5000, 5000, 9000, 400_000]).unwrap();
            let length = random.usize(1..scale);
            let Some(range) = model.get_mut(offset..offset + length) else {
                break;
            };
            let command = random.choice([READ, READ, WRITE, WRITE, ZERO]).unwrap();
            let (cookie, header) = client.prepare(0, command, offset as u64, length as u32);
            stream.extend(header);
            expected.insert(
                cookie,
                if command == READ {
                    range.to_vec()
                } else {
                    Vec::new()
                },
            );
            if command == WRITE {
                range.copy_from_slice(&noise(random.u64(..), length));
                stream.extend_from_slice(range);
            } else if command == ZERO {
                range.fill(0);
            }
            offset += length;
        }
        let mut socket = client.socket.try_clone().unwrap();
        let sender = thread::spawn(move || {
            let mut rest = &stream[..];
            while !rest.is_empty() {
                let most = random.choice([20, 3000, 100_000]).unwrap();
                let count = random.usize(1..most).min(rest.len());
                socket.write_all(rest.split_off(..count).unwrap()).unwrap();
                thread::yield_now();
            }
        });
        while !expected.is_empty() {
            let (cookie, reply) = client.reply();
            assert!(
                reply.error == 0 && expected.remove(&cookie) == Some(reply.data),
                "seed {seed}"
            );
        }
        sender.join().unwrap();
    }
    assert!(listener.connect(true).call(READ, 0, model.len() as u32) == model);
}
