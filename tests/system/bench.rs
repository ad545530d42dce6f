//! The tests of `denseram bench` that need root or another program.

use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Stdio;

use crate::support::bench::{command, denseram, ram_directory, run};
use crate::support::installed::require_program;
use crate::support::program::PROGRAM;
use crate::support::root::require_root;
use crate::support::stepped::Stepped;

#[test]
fn the_benchmark_can_switch_to_another_user_as_root() {
    require_root();
    let directory = ram_directory();
    let flags = "-u 4321:8765 -s 1 -n 0 -f";
    let set_mode = |mode| std::fs::set_permissions(&directory, PermissionsExt::from_mode(mode));
    set_mode(0o755).unwrap();
    denseram(directory.path(), &format!("bench {flags}")).failed(1, "cannot create files in");
    set_mode(0o777).unwrap();
    let stepped = Stepped::until_phase(directory.path(), flags, 2);
    let status = stepped.scratch.metadata().unwrap();
    assert_eq!(
        (status.uid(), status.gid(), status.mode() & 0o777),
        (4321, 8765, 0o600)
    );
    assert!(
        stepped
            .finish()
            .stderr
            .starts_with("Using uid:4321, gid:8765.\n")
    );
}

#[test]
fn processes_wait_for_each_other_as_root() {
    require_root();
    let unshare = require_program("unshare");
    // The semaphore has a fixed key, so use a private IPC namespace.
    let script = r#"
        run="$0 bench -q -x 1 -f -s 1 -n 0 --min-time 0 -y"
        $run 2>&1 | grep -q 'create them first' || exit 3
        $0 bench -p 2
        $run -m first & sleep 0.3
        [ -z "$(ls)" ] && echo waited
        $run -m second; wait
        $0 bench -p -1"#;
    let directory = ram_directory();
    let mut command = command(unshare, directory.path(), "--ipc sh -ec");
    command.args([script, PROGRAM]);
    let output = run(command, "").succeeded().stdout;
    assert!(output.starts_with("waited\n"), "{output}");
    assert!(
        output.contains(",first,") && output.contains(",second,"),
        "{output}"
    );
}

#[test]
fn a_terminal_gets_progress_bars() {
    let script = require_program("script");
    let directory = ram_directory();
    let mut terminal = command(script, directory.path(), "-qe /dev/null -c");
    terminal
        .env("TERM", "xterm")
        .env_remove("NO_COLOR")
        .env("PROGRAM", PROGRAM);
    terminal.arg(r#""$PROGRAM" bench -s 1 -n 0 -f --min-time 0"#);
    let mut child = terminal
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut screen = String::new();
    child
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut screen)
        .unwrap();
    assert!(child.wait().unwrap().success());
    assert!(
        screen.contains("Block write [") && !screen.contains("intelligently"),
        "{screen}"
    );
}
