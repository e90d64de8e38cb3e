//! `forebay top`.

mod view;

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use console::{Key, Term};
use forebay_admin::activity::Sampler;
use forebay_admin::describe::printable;
use forebay_units::parse_duration;

use self::view::View;
use crate::flags::ControlFlags;
use crate::output::{print, print_lines};

// limit: top.interval
const INTERVAL: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The time that each reading covers, from 100ms to 1min
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    interval: Duration,
    /// Print this many readings, one below the other, and exit
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// Print each reading as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: ControlFlags,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(INTERVAL.contains(&args.interval), "--interval must be from 100ms to 1min");
    let mut sampler = Sampler::start(args.control.service()?)?;
    let terminal = Term::stdout();
    if terminal.is_term() && !args.json && args.count.is_none() {
        return interact(&terminal, sampler, args.interval);
    }
    let mut view = View::default();
    for _ in 0..args.count.map_or(u64::MAX, u64::from) {
        std::thread::sleep(args.interval);
        let latest = sampler.sample()?;
        if args.json {
            print(&(serde_json::to_string(&latest)? + "\n"))?;
        } else {
            view.push(latest);
            print_lines(view.lines(usize::MAX, 0..usize::MAX).into_iter().chain([String::new()]))?;
        }
    }
    Ok(())
}

/// The terminal's second screen, without a cursor.
struct Screen;

impl Screen {
    fn open() -> Result<Self> {
        print("\x1b[?1049h\x1b[?25l\n").map(|()| Self)
    }

    fn draw(&self, lines: &[String], width: usize) -> Result<()> {
        let line = |text: &String| {
            let text: String = printable(text).chars().take(width.saturating_sub(1)).collect();
            let is_head = text.starts_with("TENANT ") || text.starts_with("POOL ");
            if is_head { format!("\x1b[1m{text}\x1b[0m\x1b[K") } else { text + "\x1b[K" }
        };
        let body = lines.iter().map(line).collect::<Vec<_>>().join("\r\n");
        print(&format!("\x1b[H{body}\x1b[J"))?;
        Ok(std::io::stdout().flush()?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = print("\x1b[?25h\x1b[?1049l");
    }
}

/// Runs until a key ends it. A service that goes away is waited for.
fn interact(terminal: &Term, mut sampler: Sampler, interval: Duration) -> Result<()> {
    let (sender, keys) = mpsc::channel();
    let keyboard = terminal.clone();
    // The terminal is raw only within a read, so this thread must be the one that stops first.
    std::thread::spawn(move || {
        let ends = |key: &Key| matches!(key, Key::Char('q' | 'Q') | Key::Escape | Key::CtrlC);
        while keyboard.read_key_raw().is_ok_and(|key| !ends(&key) && sender.send(key).is_ok()) {}
    });
    let screen = Screen::open()?;
    let mut view = View::default();
    let mut first = 0usize;
    let mut trouble = None;
    let mut next_reading = Instant::now() + *INTERVAL.start();
    loop {
        match keys.recv_timeout(next_reading.saturating_duration_since(Instant::now())) {
            Ok(Key::ArrowDown | Key::Char('j')) => first += 1,
            Ok(Key::ArrowUp | Key::Char('k')) => first = first.saturating_sub(1),
            Ok(_) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                next_reading = Instant::now() + interval;
                trouble = sampler.sample().map(|latest| view.push(latest)).map_err(anyhow::Error::from).err();
            }
        }
        let [height, width] = <[u16; 2]>::from(terminal.size()).map(usize::from);
        let room = view.tenants_within(width, height.saturating_sub(1));
        let count = view.tenant_count();
        first = first.min(count.saturating_sub(room));
        let shown = first..(first + room).min(count);
        let listed = shown.len();
        let head = match &trouble {
            None => {
                format!("forebay top: {listed} of {count} tenants, busiest first; arrows scroll, q quits")
            }
            Some(error) => format!("NOT UP TO DATE: {error:#}"),
        };
        let lines: Vec<_> = [head].into_iter().chain(view.lines(width, shown)).take(height).collect();
        screen.draw(&lines, width)?;
    }
}
