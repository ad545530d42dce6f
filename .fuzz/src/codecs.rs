//! The fuzz target for the codecs.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    denseram_codec::fuzz::fuzz_codecs(input);
    denseram_codec::fuzz::fuzz_difference(input);
});
