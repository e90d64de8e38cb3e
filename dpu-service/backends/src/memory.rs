//! How much memory the back ends may count on.

/// The machine's memory, or the container's if that is less.
pub fn memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    let machine = system.totalram.saturating_mul(system.mem_unit.into());
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    container.and_then(|text| text.trim().parse().ok()).unwrap_or(u64::MAX).min(machine)
}
