//! Samples of time, and the Markdown tables in which benchmarks print them.

use std::time::{Duration, Instant};

use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::sys::wait::wait;

/// Times, in milliseconds.
#[derive(Default)]
pub struct Samples {
    wall: Vec<f64>,
    cpu: Vec<f64>,
}

impl Samples {
    pub fn take<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (cpu, start) = (children_cpu(), Instant::now());
        let result = work();
        self.wall.push(start.elapsed().as_secs_f64() * 1e3);
        self.cpu.push((children_cpu() - cpu).as_secs_f64() * 1e3);
        result
    }

    /// Like [`Self::take`], and the CPU time includes the processes that `work` leaves behind, such
    /// as the helper of a native DEL. It waits for them, so this process must have no daemon.
    pub fn take_with_orphans<T>(&mut self, work: impl FnOnce() -> T) -> T {
        set_child_subreaper(true).unwrap();
        let result = self.take(work);
        let before = children_cpu();
        while wait().is_ok() {}
        set_child_subreaper(false).unwrap();
        *self.cpu.last_mut().unwrap() += (children_cpu() - before).as_secs_f64() * 1e3;
        result
    }

    pub fn p50(&self) -> f64 {
        percentile(&self.wall, 50)
    }

    pub fn max(&self) -> f64 {
        percentile(&self.wall, 100)
    }

    pub fn p99(&self) -> f64 {
        percentile(&self.wall, 99)
    }

    /// The plugins' median user and system time.
    pub fn cpu(&self) -> f64 {
        percentile(&self.cpu, 50)
    }
}

fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

fn children_cpu() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    Duration::from_micros(
        (usage.user_time() + usage.system_time()).num_microseconds().unsigned_abs(),
    )
}

/// Starts a table. `columns` are separated by `|`.
pub fn heading(title: &str, columns: &str) {
    let rule = "---|".repeat(columns.split('|').count());
    println!("\n{title}\n\n| {columns} |\n|{rule}");
}
