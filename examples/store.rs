//! Stores a file in a compressed store, and prints how much RAM that takes.
//!
//! Run it with `cargo run --release --example store -- FILE`.

use std::io;

use denseram::{Options, Store};

fn main() -> io::Result<()> {
    let path = match std::env::args_os().nth(1) {
        Some(path) => path.into(),
        None => std::env::current_exe()?,
    };
    let data = std::fs::read(path)?;
    let store = Store::new(Options::new(data.len() as u64))?;
    let show = |when| {
        let stats = store.stats();
        let [data, memory] = [stats.data_bytes, stats.memory_bytes].map(|bytes| bytes >> 10);
        println!("{when:<10}{data:>9} KiB of data in {memory} KiB of RAM");
    };

    // Each thread makes its requests through a handle of its own, at any offset.
    let (front, back) = data.split_at(data.len() / 2);
    std::thread::scope(|scope| {
        let write = |offset, part| io::Result::Ok(store.handle()?.write(offset, part)?);
        let other = scope.spawn(move || write(0, front));
        write(front.len() as u64, back).and(other.join().expect("the writer panicked"))
    })?;
    show("written");

    // A long-running program would call `maintain` periodically instead of `compact`.
    let mut maintainer = store.maintainer()?;
    maintainer.compact();
    show("compacted");

    let (mut handle, mut copy) = (store.handle()?, vec![0; data.len()]);
    handle.read(0, &mut copy)?;
    assert!(copy == data);

    handle.discard(0, store.size())?;
    maintainer.compact();
    show("discarded");
    Ok(())
}
