//! denseram refuses endless, huge or missing input quickly, and with a short message.

use std::fs;

use crate::support::clients::tool;
use crate::support::program::PROGRAM;
use crate::support::sandbox::Sandbox;

/// Runs denseram, which must fail within 30 seconds and 400 MiB of address space. Returns its error message.
#[track_caller]
fn refusal(sandbox: &Sandbox, arguments: &[&str]) -> String {
    let capped = [
        "-c",
        "ulimit -v 409600 && exec timeout 30 \"$@\"",
        "sh",
        PROGRAM,
    ];
    let output = sandbox
        .program("sh", &[&capped, arguments].concat())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(said.len() < 10_000, "{} bytes of message", said.len());
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{}: {said}",
        output.status
    );
    said
}

#[test]
fn report_refuses_bulk_within_a_memory_cap() {
    let sandbox = Sandbox::new();
    for (start, repeated, end, message) in [
        ("", "\n", "", "the input is empty"),
        ("", "> \r\n", "", "the input is empty"),
        ("", "x\n", "", "more than the limit of 2000000 lines"),
        ("", "x", "", "no result in the text"),
        (
            "{\"runs\": 0, \"a\": [",
            "0,",
            "0]}",
            "not denseram's results",
        ),
        ("", "{\"runs\":0}\n", "", "more problems"),
    ] {
        let bulk = repeated.repeat((30 << 20) / repeated.len());
        fs::write(sandbox.path("bulk"), [start, &bulk, end].concat()).unwrap();
        let said = refusal(&sandbox, &["report", "bulk"]);
        assert!(said.contains(message), "{repeated:?}: {said}");
    }
}

#[test]
fn a_named_pipe_with_no_writer_is_refused_and_a_shells_pipe_is_read() {
    let sandbox = Sandbox::new();
    tool("mkfifo", &[&sandbox.path("pipe")]);
    std::thread::scope(|scope| {
        for line in [
            &["start", "-n", "--config", "pipe"][..],
            &["import", "pipe"],
            &["report", "pipe"],
        ] {
            scope.spawn(|| assert!(refusal(&sandbox, line).contains("named pipe")));
        }
    });
    let slow = "{ sleep 3; echo PERCENT=25; } | \"$0\" import /dev/stdin";
    assert!(tool("sh", &["-c", slow, PROGRAM]).contains("25%"));
}

#[test]
fn a_message_quotes_only_the_ends_of_what_is_overlong() {
    let sandbox = Sandbox::new();
    let [word, words] = ["k", "k "].map(|piece| piece.repeat(1_000_000 / piece.len()));
    for (text, advice) in [
        (format!("[device.a]\n{word} = 1"), "the nearest valid key"),
        (
            format!("[device.a]\n\"{words}\" = 1"),
            "the nearest valid key",
        ),
        (format!("[device.{word}]"), "letters, digits"),
        (format!("[device.a]\nsize = \"{word}\""), "write it like"),
    ] {
        fs::write(sandbox.path("long.toml"), text).unwrap();
        let said = refusal(&sandbox, &["start", "-n", "--config", "long.toml"]);
        assert!(
            said.contains("long.toml:") && said.contains(advice),
            "{said}"
        );
    }
    assert!(refusal(&sandbox, &["create", "--size", &word[..100_000]]).contains("not a size"));
}
