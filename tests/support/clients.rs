//! Real NBD clients, and data to send through them.

use std::fs;
use std::process::Command;

use super::installed::{PYTHON, require_program};
use super::program::succeed;
use super::sandbox::Device;

/// Fails the test unless nbdcopy, qemu-img and Python's libnbd binding are installed.
#[track_caller]
pub fn require_nbd_clients() {
    require_program("nbdcopy");
    require_program("qemu-img");
    let import = Command::new(PYTHON).args(["-c", "import nbd"]).output();
    assert!(
        import.is_ok_and(|output| output.status.success()),
        "this test needs the package python3-libnbd; run tools/tests/set-up to install it"
    );
}

#[track_caller]
pub fn tool(program: &str, arguments: &[&str]) -> String {
    succeed(Command::new(program).args(arguments))
}

/// Runs a Python script in which `h` is a libnbd handle that is connected to the device.
#[track_caller]
pub fn libnbd(device: &Device, script: &str) -> String {
    tool(PYTHON, &["-m", "nbd", "-u", &device.address, "-c", script])
}

/// Fails unless the device holds the image and then zeros.
#[track_caller]
pub fn assert_holds(device: &Device, image: &str) {
    let compare = ["compare", "-f", "raw", "-F", "raw"];
    tool(
        "qemu-img",
        &[&compare[..], &[image, &device.address]].concat(),
    );
}

/// Copies `data` to the start of an export, and returns the path of a file with the same data.
#[track_caller]
pub fn fill(device: &Device, data: &[u8]) -> String {
    let file = device.sandbox.path(&format!("{}.data", device.name));
    fs::write(&file, data).unwrap();
    tool("nbdcopy", &[&file, &device.address]);
    file
}

/// Text made of random words. Its pages all differ, and compress well.
pub fn text(bytes: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(bytes);
    let mut word = || (0..12).map(|_| random.lowercase()).collect::<String>();
    let words: Vec<_> = (0..200).map(|_| word() + " ").collect();
    let mut data = Vec::new();
    while data.len() < bytes as usize {
        data.extend(words[random.usize(..words.len())].as_bytes());
    }
    data.truncate(bytes as usize);
    data
}

/// Python code that attaches the region whose id is `sys.argv[1]`, and maps its header as the array `words`.
/// On failure it prints the errno's name and exits.
pub const ATTACH: &str = "
import ctypes, errno, sys
libc = ctypes.CDLL(None, use_errno=True)
libc.shmat.restype = ctypes.c_ssize_t
address = libc.shmat(int(sys.argv[1]), None, 0)
if address == -1:
    print(errno.errorcode[ctypes.get_errno()])
    sys.exit()
words = (ctypes.c_uint64 * 128).from_address(address)
";
