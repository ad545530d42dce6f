//! Runs the five sequential phases on one large file, and then starts the seek phase.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, BufReader, BufWriter, Read, Write};

use anyhow::{Context, Result};
use denseram_linux::mounts::is_tmpfs;
use denseram_size as size;

use super::meter::PhaseTimer;
use super::plan::{BenchPlan, BonnieVersion, LargeFilePlan};
use super::seeks;
use super::session::BenchSession;
use super::test_file::{OpenFile, TestFile, cached_share};
use crate::phase::Phase;

/// The size of stdio's buffer in bytes. bonnie++ 1.03e's per-character phases go through that buffer.
const STDIO_BUFFER: usize = 4096;

/// Runs the six large-file phases, and removes their files.
pub fn run(session: &mut BenchSession) -> Result<()> {
    let plan = session.plan;
    let Some(work) = plan.large_file else {
        return Ok(());
    };
    let mut files: Vec<_> = (0..plan.concurrency)
        .map(|worker| TestFile::new(session.scratch_path(worker), worker, plan, work))
        .collect();
    for phase in Phase::DATA.into_iter().filter(|phase| phase.moves_bytes()) {
        let bytes = match phase.is_per_character() {
            true => work.per_character_bytes,
            false => work.bytes,
        };
        if bytes == 0 {
            continue;
        }
        let mut meter = session.begin(phase, bytes / work.chunk)?;
        while meter.wants_another_pass() {
            meter.expect_cached(prepare(session, phase, &mut files, work)?);
            pass(&mut meter, plan, &files, bytes / work.chunk, work.chunk)?;
            match phase {
                Phase::PutBlock => note_device_memory(session, &files)?,
                Phase::Rewrite => (files.iter_mut())
                    .for_each(|file| file.rewrites = file.rewrites.wrapping_add(1)),
                _ => {}
            }
        }
        session.finish(&meter);
    }
    seeks::run(session, &files, work)
}

/// Prepares the files for one pass, outside the timed section. Returns the fraction of the pass that the page
/// cache is expected to serve.
fn prepare(
    session: &BenchSession,
    phase: Phase,
    files: &mut [TestFile],
    work: LargeFilePlan,
) -> Result<f64> {
    let plan = session.plan;
    if !matches!(phase, Phase::Putc | Phase::PutBlock) {
        return cached_share(plan, files, work);
    }
    files.iter_mut().try_for_each(TestFile::recreate)?;
    // Flush now, so that freeing the previous pass's blocks is not timed as part of this pass.
    let directory = File::open(session.directory).context("cannot open the directory")?;
    rustix::fs::syncfs(&directory).context("cannot flush the file system")?;
    if is_tmpfs(&rustix::fs::fstatfs(&directory)?) {
        return Ok(1.0);
    }
    let reaches_device = flushes(plan, phase) || is_direct(plan, phase);
    // By default the kernel lets a fifth of RAM be dirty before it makes a writer wait.
    let unwritten = size::total_ram() as f64 / 5.0 / (work.bytes * plan.concurrency) as f64;
    Ok(if reaches_device { 0.0 } else { unwritten })
}

/// Records the device's RAM use, after the first pass only. After later passes the device may still hold
/// blocks of deleted files.
fn note_device_memory(session: &mut BenchSession, files: &[TestFile]) -> Result<()> {
    if let (None, Some(ask)) = (session.memory_bytes, session.device_memory) {
        (files.iter()).try_for_each(|file| file.open(false)?.flush())?;
        session.memory_bytes = Some(ask()?);
    }
    Ok(())
}

fn is_direct(plan: &BenchPlan, phase: Phase) -> bool {
    plan.direct && !phase.is_per_character()
}

fn flushes(plan: &BenchPlan, phase: Phase) -> bool {
    match phase.is_per_character() {
        true => plan.method == BonnieVersion::V2,
        false => plan.flushes_blocks(),
    }
}

fn pass(
    meter: &mut PhaseTimer,
    plan: &BenchPlan,
    files: &[TestFile],
    blocks: u64,
    chunk: u64,
) -> Result<()> {
    let phase = meter.phase;
    let opened = files.iter().map(|file| file.open(is_direct(plan, phase)));
    meter.pass(opened.collect::<Result<_>>()?, |mut file, watch| {
        for block in 0..blocks {
            transfer(phase, plan, &mut file, block)?;
            watch.lap(chunk)?;
        }
        file.close(flushes(plan, phase))
    })
}

fn transfer(phase: Phase, plan: &BenchPlan, file: &mut OpenFile, block: u64) -> Result<()> {
    match phase {
        Phase::Putc => {
            file.make_characters(block, &plan.data);
            let (part, buffer) = file.access(block);
            write_characters(part, buffer, plan.method)
                .map_err(|error| file.failure("write", block, error))
        }
        Phase::PutBlock => {
            file.make(block);
            file.write(block)
        }
        Phase::Getc => {
            let (part, buffer) = file.access(block);
            read_characters(part, buffer, plan.method)
                .map_err(|error| file.failure("read", block, error))?;
            file.verify(block)
        }
        _ => {
            file.read(block)?;
            file.verify(block)?;
            match phase {
                Phase::Rewrite => file.update(block, 1),
                _ => Ok(()),
            }
        }
    }
}

// `black_box` keeps the compiler from merging the characters back into one copy.
fn write_characters(part: &File, bytes: &[u8], method: BonnieVersion) -> io::Result<()> {
    fn one_by_one(mut writer: impl Write, bytes: &[u8]) -> io::Result<()> {
        (bytes.iter()).try_for_each(|&byte| black_box(&mut writer).write_all(&[byte]))?;
        writer.flush()
    }
    match method {
        BonnieVersion::V1 => one_by_one(BufWriter::with_capacity(STDIO_BUFFER, part), bytes),
        BonnieVersion::V2 => one_by_one(part, bytes),
    }
}

fn read_characters(part: &File, bytes: &mut [u8], method: BonnieVersion) -> io::Result<()> {
    fn one_by_one(mut reader: impl Read, bytes: &mut [u8]) -> io::Result<()> {
        (bytes.chunks_mut(1)).try_for_each(|byte| black_box(&mut reader).read_exact(byte))
    }
    // Both sizes are powers of two, so the buffer never reads ahead into the next block.
    let capacity = STDIO_BUFFER.min(bytes.len());
    match method {
        BonnieVersion::V1 => one_by_one(BufReader::with_capacity(capacity, part), bytes),
        BonnieVersion::V2 => one_by_one(part, bytes),
    }
}
