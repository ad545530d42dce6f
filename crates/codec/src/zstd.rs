//! Wraps zstd so that it works in memory that we provide, and never allocates.
//!
//! Frames have no magic number, content size or checksum, because the object's header makes them redundant.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;
use std::{io, ptr};

use denseram_linux::memory::Buffer;
use zstd_sys::ZSTD_dictContentType_e::{ZSTD_dct_auto, ZSTD_dct_fullDict};
use zstd_sys::ZSTD_dictLoadMethod_e::ZSTD_dlm_byRef;
use zstd_sys::ZSTD_strategy::{ZSTD_btultra, ZSTD_dfast, ZSTD_lazy2};
use zstd_sys::{ZSTD_cParameter as Parameter, *};

use super::object::CLUSTER;
use super::page::PAGE;

/// The highest zstd level allowed. Higher levels need far more memory, and gain nothing on a single page.
pub const MAX_LEVEL: u8 = 19;
const MAGICLESS: i32 = 1;

/// How hard zstd searches for matches in a dense object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// For single pages, which writes may be waiting for.
    Quick,
    /// For clusters. It takes about four times as long as `Quick`.
    Thorough,
    /// For `compact`. It takes five times as long as `Thorough`, and saves a further 3 to 4%.
    Densest,
}

impl Effort {
    fn parameters(self) -> ZSTD_compressionParameters {
        let (strategy, hash, chain, search, shortest, target) = match self {
            Self::Quick => (ZSTD_dfast, 15, 14, 1, 5, 0),
            Self::Thorough => (ZSTD_lazy2, 15, 14, 4, 4, 8),
            Self::Densest => (ZSTD_btultra, 17, 18, 3, 3, 48),
        };
        ZSTD_compressionParameters {
            windowLog: 18,
            chainLog: chain,
            hashLog: hash,
            searchLog: search,
            minMatch: shortest,
            targetLength: target,
            strategy,
        }
    }

    fn and_below(self) -> impl Iterator<Item = Self> {
        [Self::Quick, Self::Thorough, Self::Densest]
            .into_iter()
            .filter(move |&effort| effort <= self)
    }

    /// The zstd level to use for this effort when there is no dictionary.
    fn level(self) -> u8 {
        match self {
            Self::Quick => 3,
            Self::Thorough => 7,
            Self::Densest => 13,
        }
    }
}

fn largest(needs: impl Iterator<Item = usize>) -> usize {
    Buffer::bytes_for(needs.max().unwrap_or(0))
}

fn succeeded(code: usize) -> Option<usize> {
    // SAFETY: a pure function.
    (unsafe { ZSTD_isError(code) } == 0).then_some(code)
}

/// A dictionary's bytes. zstd keeps pointers into them, so each prepared dictionary holds a reference.
pub type DictionaryContent = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A zstd object, and the memory that it is built in. `object` is null until it has been built. The memory
/// and the pointer change only through `&mut self`.
struct Workspace<T> {
    memory: Buffer,
    object: *mut T,
    content: Option<DictionaryContent>,
}

// SAFETY: zstd's objects are not tied to a thread.
unsafe impl<T> Send for Workspace<T> {}
// SAFETY: only prepared dictionaries are used through a shared reference, and zstd only reads those.
unsafe impl<T> Sync for Workspace<T> {}

impl<T> Workspace<T> {
    fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self {
            memory: Buffer::scratch(bytes)?,
            object: ptr::null_mut(),
            content: None,
        })
    }

    fn room(&mut self) -> (*mut c_void, usize) {
        (self.memory.as_mut_ptr().cast(), self.memory.len())
    }

    fn release(&mut self) {
        (self.object, self.content) = (ptr::null_mut(), None);
        self.memory.release();
    }

    /// Builds a prepared dictionary in the workspace, by calling `make` with `content[start..]`. Returns
    /// false if `make` fails.
    fn load(
        &mut self,
        (content, start): (DictionaryContent, usize),
        make: impl FnOnce((*mut c_void, usize), &[u8], ZSTD_dictContentType_e) -> *const T,
    ) -> bool {
        let bytes = &(*content).as_ref()[start..];
        let kind = if bytes.is_empty() {
            ZSTD_dct_auto
        } else {
            ZSTD_dct_fullDict
        };
        self.object = make(self.room(), bytes, kind).cast_mut();
        self.content = (!self.object.is_null()).then_some(content);
        self.content.is_some()
    }
}

/// A dictionary prepared for compressing.
pub struct CDict(Workspace<ZSTD_CDict>);

impl CDict {
    /// Reserves enough memory for any effort up to `most`.
    pub fn new(most: Effort) -> io::Result<Self> {
        Workspace::new(Self::bytes(most)).map(Self)
    }

    pub fn bytes(most: Effort) -> usize {
        // SAFETY: a pure function.
        let need = |effort: Effort| unsafe {
            ZSTD_estimateCDictSize_advanced(0, effort.parameters(), ZSTD_dlm_byRef)
        };
        largest(most.and_below().map(need))
    }

    /// Prepares the zstd dictionary that begins at byte `start` of `content`. Returns false if it is invalid.
    pub fn load(&mut self, content: DictionaryContent, start: usize, effort: Effort) -> bool {
        self.0
            .load((content, start), |(room, bytes), content, kind| {
                let (start, length) = (content.as_ptr().cast(), content.len());
                // SAFETY: the workspace keeps both ranges valid and unchanged while the object lives.
                unsafe {
                    ZSTD_initStaticCDict(
                        room,
                        bytes,
                        start,
                        length,
                        ZSTD_dlm_byRef,
                        kind,
                        effort.parameters(),
                    )
                }
            })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// A dictionary prepared for decompressing.
pub(crate) struct DDict(Workspace<ZSTD_DDict>);

impl DDict {
    pub fn new() -> io::Result<Self> {
        Workspace::new(Self::bytes()).map(Self)
    }

    pub fn bytes() -> usize {
        // SAFETY: a pure function.
        Buffer::bytes_for(unsafe { ZSTD_estimateDDictSize(0, ZSTD_dlm_byRef) })
    }

    /// Prepares the zstd dictionary that begins at byte `start` of `content`. Returns false if it is invalid.
    pub fn load(&mut self, content: DictionaryContent, start: usize) -> bool {
        self.0
            .load((content, start), |(room, bytes), content, kind| {
                let (start, length) = (content.as_ptr().cast(), content.len());
                // SAFETY: the workspace keeps both ranges valid and unchanged while the object lives.
                unsafe { ZSTD_initStaticDDict(room, bytes, start, length, ZSTD_dlm_byRef, kind) }
            })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// The settings for one call of [`Compressor::compress`].
#[derive(Clone, Copy)]
pub enum Parameters<'a> {
    Level(u8),
    Effort(Effort),
    Dictionary(&'a CDict),
}

/// The largest input that a compressor must handle, which decides the size of its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompressorInput {
    /// One page, at any level.
    Page,
    /// One page, at [`Effort::Quick`].
    QuickPage,
    /// A cluster, at any effort up to the given one.
    Cluster(Effort),
}

impl CompressorInput {
    pub(crate) fn pages(self) -> usize {
        match self {
            Self::Page | Self::QuickPage => 1,
            Self::Cluster(_) => CLUSTER,
        }
    }
}

pub struct Compressor(Workspace<ZSTD_CCtx>);

impl Compressor {
    pub fn new(input: CompressorInput) -> io::Result<Self> {
        Workspace::new(Self::bytes(input)).map(Self)
    }

    pub fn bytes(input: CompressorInput) -> usize {
        // SAFETY: a pure function.
        let need = |parameters| unsafe { ZSTD_estimateCCtxSize_usingCParams(parameters) };
        let at_level = |level| need(level_parameters(level, PAGE));
        let most = match input {
            CompressorInput::Page => return largest((1..=MAX_LEVEL).map(at_level)),
            // For an input this small, zstd searches a dictionary's tables in place. The context then needs no
            // more room than without a dictionary.
            CompressorInput::QuickPage => {
                return Buffer::bytes_for(at_level(Effort::Quick.level()));
            }
            CompressorInput::Cluster(most) => most,
        };
        let both = |effort: Effort| {
            // zstd sizes its buffers by the input, but may copy its tables from the dictionary. So a window
            // as small as the input gives the right estimate. The exception is the table for 3-byte matches,
            // which is sized by the real window.
            let mut with_dictionary = effort.parameters();
            if with_dictionary.minMatch > 3 {
                with_dictionary.windowLog = (CLUSTER * PAGE).ilog2();
            }
            let sizes = (0..=CLUSTER.ilog2()).map(|doublings| PAGE << doublings);
            sizes
                .map(move |size| level_parameters(effort.level(), size))
                .chain([with_dictionary])
        };
        largest(most.and_below().flat_map(both).map(need))
    }

    /// Compresses `input` into `out`. Returns the length in bytes, or `None` if the result does not fit.
    pub fn compress(
        &mut self,
        input: &[u8],
        out: &mut [u8],
        parameters: Parameters,
    ) -> Option<usize> {
        let (level, cdict) = match parameters {
            Parameters::Level(level) => (level, ptr::null_mut()),
            Parameters::Effort(effort) => (effort.level(), ptr::null_mut()),
            Parameters::Dictionary(cdict) => (0, cdict.0.object),
        };
        let context = self.context();
        // SAFETY: the context and slices are valid, and the dictionary is borrowed for the call. The context
        // may still point to an earlier dictionary, but that pointer is replaced before it is read.
        succeeded(unsafe {
            ZSTD_CCtx_reset(context, ZSTD_ResetDirective::ZSTD_reset_session_only);
            ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_compressionLevel, level.into());
            ZSTD_CCtx_refCDict(context, cdict);
            ZSTD_compress2(
                context,
                out.as_mut_ptr().cast(),
                out.len(),
                input.as_ptr().cast(),
                input.len(),
            )
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }

    fn context(&mut self) -> *mut ZSTD_CCtx {
        if self.0.object.is_null() {
            let (room, bytes) = self.0.room();
            // SAFETY: the workspace's memory is ours alone, aligned, and as large as zstd asked for.
            unsafe {
                let context = ZSTD_initStaticCCtx(room, bytes);
                assert!(!context.is_null());
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_experimentalParam2, MAGICLESS);
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_contentSizeFlag, 0);
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_dictIDFlag, 0);
                self.0.object = context;
            }
        }
        self.0.object
    }
}

fn level_parameters(level: u8, input: usize) -> ZSTD_compressionParameters {
    // SAFETY: a pure function.
    unsafe { ZSTD_getCParams(level.into(), input as u64, 0) }
}

pub(crate) struct Decompressor(Workspace<ZSTD_DCtx>);

impl Decompressor {
    pub fn new() -> io::Result<Self> {
        Workspace::new(Self::bytes()).map(Self)
    }

    pub fn bytes() -> usize {
        // SAFETY: a pure function.
        Buffer::bytes_for(unsafe { ZSTD_estimateDCtxSize() })
    }

    /// Decompresses `input` into `out`. Returns the length in bytes, or `None` if the input is invalid.
    pub fn decompress(
        &mut self,
        input: &[u8],
        out: &mut [u8],
        ddict: Option<&DDict>,
    ) -> Option<usize> {
        if self.0.object.is_null() {
            let (room, bytes) = self.0.room();
            // SAFETY: the workspace's memory is ours alone, aligned, and as large as zstd asked for.
            unsafe {
                self.0.object = ZSTD_initStaticDCtx(room, bytes);
                assert!(!self.0.object.is_null());
                ZSTD_DCtx_setParameter(
                    self.0.object,
                    ZSTD_dParameter::ZSTD_d_experimentalParam1,
                    MAGICLESS,
                );
            }
        }
        let ddict = ddict.map_or(ptr::null_mut(), |ddict| ddict.0.object);
        // SAFETY: the context and slices are valid, and zstd is safe against any input.
        succeeded(unsafe {
            ZSTD_decompress_usingDDict(
                self.0.object,
                out.as_mut_ptr().cast(),
                out.len(),
                input.as_ptr().cast(),
                input.len(),
                ddict,
            )
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// Trains a zstd dictionary of at most `most_bytes`. `samples` holds the samples end to end, and `sizes`
/// their lengths. `None` if zstd fails. Unlike the rest of this module, this function allocates.
pub fn train(samples: &[u8], sizes: &[usize], most_bytes: usize) -> Option<Vec<u8>> {
    assert!(sizes.iter().sum::<usize>() <= samples.len());
    let mut dictionary = vec![0_u8; most_bytes];
    // SAFETY: the parameters are plain numbers, for which zero means the default.
    let mut parameters: ZDICT_fastCover_params_t = unsafe { std::mem::zeroed() };
    (parameters.k, parameters.d, parameters.f, parameters.accel) = (200, 6, 17, 2);
    // SAFETY: the sizes add up to no more than `samples`, and the lengths are the buffers' own.
    let length = succeeded(unsafe {
        ZDICT_trainFromBuffer_fastCover(
            dictionary.as_mut_ptr().cast(),
            dictionary.len(),
            samples.as_ptr().cast(),
            sizes.as_ptr(),
            sizes.len() as u32,
            parameters,
        )
    })?;
    dictionary.truncate(length);
    Some(dictionary)
}
