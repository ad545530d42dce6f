//! Real NBD clients, and data to send through them.

use std::fs;
use std::process::Command;

use super::{Device, cannot_run, mixed_image, succeed};

/// Debian's libnbd binding is for this Python alone.
pub const PYTHON: &str = "/usr/bin/python3";

pub fn has_clients() -> bool {
    let works = |program, arguments: &[&str]| {
        let output = Command::new(program).args(arguments).output();
        output.is_ok_and(|output| output.status.success())
    };
    let found = works("nbdcopy", &["--version"])
        && works("qemu-img", &["--version"])
        && works(PYTHON, &["-c", "import nbd"]);
    if !found {
        cannot_run("it needs libnbd-bin, python3-libnbd and qemu-utils");
    }
    found
}

/// The mixed image, if it and the clients are here.
pub fn image() -> Option<String> {
    let image = mixed_image().map(|path| path.display().to_string());
    if image.is_none() {
        cannot_run("it needs the mixed image of tools/corpus.py");
    }
    image.filter(|_| has_clients())
}

#[track_caller]
pub fn tool(program: &str, arguments: &[&str]) -> String {
    succeed(Command::new(program).args(arguments))
}

/// Runs Python with `h` connected to the device.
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

/// Copies `data` to the start of an export, and returns a file that holds the same.
#[track_caller]
pub fn fill(device: &Device, data: &[u8]) -> String {
    let file = device.sandbox.path(&format!("{}.data", device.name));
    fs::write(&file, data).unwrap();
    tool("nbdcopy", &[&file, &device.address]);
    file
}

/// Bytes that do not compress.
pub fn noise(bytes: u64) -> Vec<u8> {
    let mut data = vec![0; bytes as usize];
    fastrand::Rng::with_seed(bytes).fill(&mut data);
    data
}

/// A log, whose pages all differ and compress well.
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

/// Python that leaves in `words` the header of the region `sys.argv[1]`, or prints why not.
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
