//! Chooses at run time between two builds of the word codec.
//!
//! One build runs on any CPU. The other needs x86-64 with BMI and LZCNT, which have faster shifts and bit
//! scans. AArch64 needs no second build, because its base instruction set has the equivalents.
#![allow(unsafe_code)]

use super::encode::Codebook;
use super::model::WordModel;
use super::tokens::Tokens;
use crate::object::Part;
use crate::page::Page;

macro_rules! dispatched {
    ($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        $(#[$doc])*
        pub fn $name($($argument: $type),*) -> $result {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "bmi1,bmi2,lzcnt")]
                fn quick($($argument: $type),*) -> $result {
                    super::$name::$name($($argument),*)
                }
                if is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("lzcnt") {
                    // SAFETY: the check above shows that the CPU has these instructions.
                    return unsafe { quick($($argument),*) };
                }
            }
            super::$name::$name($($argument),*)
        }
    };
}

dispatched! {
    /// Encodes a page into `tokens` and `literals`. `codebook` must have a model loaded. `None` if the page
    /// should be stored without this codec.
    encode(
        codebook: &Codebook,
        page: &Page,
        tokens: &mut Tokens,
        literals: &mut Page
    ) -> Option<Part>
}

dispatched! {
    /// Decodes a page, and returns the bytes of `tokens` consumed. `None` if the input is invalid.
    decode(model: &WordModel, tokens: &Tokens, literals: &[u8], page: &mut Page) -> Option<usize>
}
