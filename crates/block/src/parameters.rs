//! The facts about a device from which its route is created and sized.

/// What a route needs to know about the device that it serves.
#[derive(Clone, Copy)]
pub struct RouteParameters<'a> {
    pub name: &'a str,
    /// The device's size in bytes.
    pub size: u64,
    pub sector_bytes: u32,
    /// The device's memory limit in bytes.
    pub limit: Option<u64>,
    pub is_swap: bool,
    /// Whether the serving threads will get real-time scheduling.
    pub has_real_time: bool,
    /// Reads how many bytes real-time threads can allocate below the min watermark. It is a function, because
    /// creating a route for swap may raise that watermark.
    pub real_time_margin: fn() -> u64,
}
