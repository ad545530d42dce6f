//! Who may use a device's control socket and region, and what bad input does to them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use crate::support::clients::{ATTACH, assert_holds, fill, require_nbd_clients, text, tool};
use crate::support::installed::PYTHON;
use crate::support::noise::noise;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{NOBODY, require_root};
use crate::support::sandbox::{MIB, Sandbox};

/// Python that asks the control socket for the status, and prints how the answer begins.
const ASK: &str = r#"
import errno, socket
control = socket.socket(socket.AF_UNIX)
if error := control.connect_ex('run/disk.ctl'):
    print(errno.errorcode[error])
else:
    try:
        control.sendall(b'{"request": "status"}\n')
    except BrokenPipeError:
        pass
    print(control.recv(4096).decode())
"#;

#[test]
fn only_the_owner_and_root_reach_the_control_socket_and_the_region_as_root() {
    require_root();
    require_nbd_clients();
    let (owner, stranger) = (NOBODY, NOBODY - 1);
    let sandbox = Sandbox::new();
    let program = sandbox.path("denseram");
    tool("cp", &[PROGRAM, &program]);
    chown(sandbox.path(""), Some(owner), Some(owner)).unwrap();
    let run_as = |user, program, arguments: &[&str]| {
        succeed(sandbox.program(program, arguments).uid(user).gid(user))
    };
    let create = ["create", "disk", "--size", "8M", "--nbd", "disk.sock"];
    run_as(owner, &program, &create);
    let region = sandbox.device("disk").region();
    let magic = format!("{ATTACH}print(bytes(words)[:8].decode())");
    let attach = |user| run_as(user, PYTHON, &["-c", &magic, &region]);
    let ask = |user| run_as(user, PYTHON, &["-c", ASK]);

    for user in [owner, 0] {
        assert_eq!(attach(user), "denseram");
        assert!(ask(user).starts_with(r#"{"status":"#));
    }
    assert_eq!([attach(stranger), ask(stranger)], ["EACCES"; 2]);
    // The worker checks too, in case the files' modes are loosened.
    for (file, mode) in [("run", 0o755), ("run/disk.ctl", 0o777)] {
        fs::set_permissions(sandbox.path(file), fs::Permissions::from_mode(mode)).unwrap();
    }
    assert!(ask(stranger).contains("only its owner and root"));
}

#[test]
fn garbage_on_the_control_socket_harms_nothing() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let connect = || UnixStream::connect(sandbox.path("run/disk.ctl")).unwrap();
    let requests = [
        "",
        "null",
        r#"{"request": "status""#,
        r#"{"request": "explode"}"#,
        r#"{"request": "set", "limit": -1}"#,
        r#"{"request": "set", "limit": 0}"#,
        r#"{"request": "set", "algorithm": "zstd:255"}"#,
        r#"{"request": "write_back", "idle_seconds": 18446744073709551615}"#,
        &"[".repeat(1000),
        &" ".repeat(100_000),
    ]
    .map(|line| format!("{line}\n").into_bytes());
    for request in requests.into_iter().chain((0..50).map(|n| noise(n * 97))) {
        let (mut control, mut reply) = (connect(), String::new());
        // The worker stops listening to a request that is too long.
        let _ = control.write_all(&request);
        let _ = control.shutdown(Shutdown::Write);
        BufReader::new(control).read_line(&mut reply).unwrap();
        assert!(reply.starts_with(r#"{"failed":"#), "{reply}");
    }
    // One client leaves without its answer, and another stays without a word.
    connect().write_all(b"{\"request\": \"status\"}\n").unwrap();
    let _silent = connect();
    let status = device.status();
    assert!(status["restarts"] == 0 && status["algorithm"] == "auto");
    assert!(status["limit_bytes"].is_null());
    assert_holds(&device, &data);
}
