//! The process that trains a dictionary for swap that is about to be full.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::support::installed::mixed_image;
use crate::support::program::PROGRAM;
use crate::support::root::require_root;
use crate::support::sandbox::MIB;

const PAGE: usize = 4096;
const SAMPLED_PAGES: usize = 1152;

#[test]
fn an_urgent_trainer_has_all_its_memory_once_it_has_its_sample_as_root() {
    require_root();
    let image = mixed_image();
    // The trainer's input: 4 zero bytes for "no current dictionary", and then pages from all over the image.
    let (image, mut sample) = (
        File::open(image).unwrap(),
        vec![0; 4 + SAMPLED_PAGES * PAGE],
    );
    for (number, page) in (0..).zip(sample[4..].chunks_mut(PAGE)) {
        image.read_exact_at(page, number * MIB / 4).unwrap();
    }
    let mut trainer = Command::new(PROGRAM)
        .arg0("@denseram")
        .arg("train-urgently")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let figure = |file, before: &str, place| -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", trainer.id())).unwrap();
        let mut words = text.split_once(before).unwrap().1.split_whitespace();
        words.nth(place).unwrap().parse().unwrap()
    };
    let faults = || figure("stat", ")", 7);

    let (mut input, mut output) = (trainer.stdin.as_ref().unwrap(), Vec::new());
    let (most, rest) = sample.split_at(sample.len() - PAGE);
    input.write_all(most).unwrap();
    let (before, kib) = (faults(), figure("status", "RssAnon:", 0));
    input.write_all(rest).unwrap();
    let result = rustix::io::dup(trainer.stdout.as_ref().unwrap()).unwrap();
    File::from(result).read_to_end(&mut output).unwrap();
    // Until the trainer is reaped, /proc still shows its counts.
    let after = faults();
    assert!(trainer.wait().unwrap().success());

    assert!(output.len() > 50_000, "there is no dictionary");
    // The kernel may migrate a few pages meanwhile, and those count as faults too.
    assert!(after < before + 32, "{before} faults rose to {after}");
    assert!(kib <= 8704, "{kib} KiB is more than a limit sets aside");
}
