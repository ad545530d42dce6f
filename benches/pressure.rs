//! Measures how densely pages are stored at the moment that they are written, while memory is short.
//!
//! The first quarter of each image is written with RAM to spare, and trains the dictionary. No maintenance runs
//! while the rest is written. `tools/bench/run alike` makes the images of like processes.

use std::time::SystemTime;

use denseram_store::pressure::MachineRoom;
use denseram_store::{Algorithm, Environment, Options, PAGE, Store};

mod corpus;

const IMAGES: [&str; 9] = [
    "mixed.img",
    "pythons.pages",
    "services.pages",
    "jvms.pages",
    "compilers.pages",
    "perls.pages",
    "redises.pages",
    "browser.pages",
    "guests.pages",
];

/// The bytes of data for each byte of RAM that the last three quarters of `image` take.
fn density(image: &[u8], algorithm: Algorithm) -> f64 {
    let store = Store::new(Options::new(image.len() as u64).algorithm(algorithm)).unwrap();
    let (mut handle, mut maintainer) = (store.handle().unwrap(), store.maintainer().unwrap());
    let (early, late) = image.split_at(image.len() / 4 / PAGE * PAGE);
    handle.write(0, early).unwrap();
    let machine = Some(MachineRoom {
        left: 0,
        reclaim_below: 1 << 40,
        stop_below: None,
    });
    store.set_environment(Environment {
        machine,
        ..Environment::default()
    });
    maintainer.maintain(SystemTime::now(), 1);
    let before = store.stats().memory_bytes;
    handle.write(early.len() as u64, late).unwrap();
    late.len() as f64 / (store.stats().memory_bytes - before) as f64
}

fn main() {
    println!("| | zstd 3 | auto | Ratio |\n|---|--:|--:|--:|");
    for name in IMAGES {
        let Some(image) = corpus::read(name) else {
            continue;
        };
        let [zstd, auto] = [Algorithm::Zstd(3), Algorithm::Auto].map(|it| density(&image, it));
        println!("| {name} | {zstd:.2} | {auto:.2} | {:.2} |", auto / zstd);
    }
}
