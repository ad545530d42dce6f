//! Reads the listed pages from their files or processes.

use std::fs::File;
use std::io;
use std::rc::Rc;

use denseram_store::PAGE;

use super::files;
use super::memory::ProcessMemory;
use super::population::{PageSource, RunPiece};

enum OpenSource {
    File(File),
    Process(ProcessMemory),
}

/// Keeps the last source open.
#[derive(Default)]
pub struct SourceReader(Option<(Rc<PageSource>, OpenSource)>);

impl SourceReader {
    /// Fills `pages` from `piece`, starting at the page with this `number`.
    pub fn read(&mut self, piece: &RunPiece, number: u64, pages: &mut [u8]) -> io::Result<()> {
        let last = self.0.take().filter(|last| last.0 == piece.source);
        let opened = match (last, &*piece.source) {
            (Some((_, opened)), _) => opened,
            (None, PageSource::File(path)) => OpenSource::File(files::open(path)?),
            (None, PageSource::Process(pid)) => OpenSource::Process(ProcessMemory::open(*pid)?),
        };
        let offset = piece.offset + (number - piece.number) * PAGE as u64;
        match &self.0.insert((piece.source.clone(), opened)).1 {
            OpenSource::File(file) => files::read(file, offset, pages),
            OpenSource::Process(process) => process.read(offset, pages),
        }
    }
}
