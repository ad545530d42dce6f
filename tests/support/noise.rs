//! Incompressible test data.

/// Bytes that do not compress.
pub fn noise(bytes: u64) -> Vec<u8> {
    let mut data = vec![0; bytes as usize];
    fastrand::Rng::with_seed(bytes).fill(&mut data);
    data
}
