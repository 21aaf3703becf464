//! The demo's output: a line for each event and, on a terminal, a live status line below them.

use std::fmt::Display;
use std::io::{self, IsTerminal, Stdout, Write};
use std::time::Instant;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};

use super::totals::Check;

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const ERASE_LINE: &str = "\r\x1b[K";
const BAR_WIDTH: u64 = 24;

#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Good,
    Trouble,
    Bad,
}

impl Tone {
    fn style(self) -> Style {
        let colour = match self {
            Self::Plain => AnsiColor::Cyan,
            Self::Good => AnsiColor::Green,
            Self::Trouble => AnsiColor::Yellow,
            Self::Bad => AnsiColor::Red,
        };
        colour.on_default().bold()
    }
}

pub struct Screen {
    out: AutoStream<Stdout>,
    live: bool,
    started: Instant,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let mut out = anstream::stdout();
        let live = io::stdout().is_terminal() && out.current_choice() != ColorChoice::Never;
        writeln!(out, "{BOLD}Steadfast demo{BOLD:#}: a billing consumer has a bad day, in about 15 seconds.")?;
        writeln!(out, "{DIM}The engine is real. The broker and the payment service are in memory.{DIM:#}\n")?;
        Ok(Self { out, live, started: Instant::now() })
    }

    pub fn event(&mut self, tone: Tone, label: &str, text: impl Display) -> io::Result<()> {
        let (seconds, style, erase) = (self.started.elapsed().as_secs_f32(), tone.style(), self.erase());
        writeln!(self.out, "{erase}{DIM}{seconds:5.1}s{DIM:#}  {style}{label:<11}{style:#}  {text}")
    }

    pub fn progress(&mut self, done: u64, total: u64, backlog: u64, paused: bool) -> io::Result<()> {
        if !self.live {
            return Ok(());
        }
        let (style, state) = if paused { (Tone::Bad.style(), "paused") } else { (Tone::Good.style(), "flowing") };
        let filled = (done * BAR_WIDTH / total).min(BAR_WIDTH);
        let (full, empty) = ("━".repeat(filled as usize), "─".repeat((BAR_WIDTH - filled) as usize));
        let bar = format!("{style}{state:<11}  {full}{style:#}{DIM}{empty}{DIM:#}");
        write!(self.out, "{ERASE_LINE}        {bar}  {done}/{total} done, {backlog} waiting")?;
        self.out.flush()
    }

    pub fn close(mut self, checks: &[Check]) -> io::Result<()> {
        let erase = self.erase();
        writeln!(self.out, "{erase}\n{BOLD}Totals{BOLD:#}")?;
        for Check { claim, holds } in checks {
            let (style, mark) = if *holds { (Tone::Good.style(), "ok") } else { (Tone::Bad.style(), "FAILED") };
            writeln!(self.out, "{style}{mark:>6}{style:#}  {claim}")?;
        }
        writeln!(self.out, "\nTo do this for your own broker and HTTP service: {BOLD}steadfast run FILE{BOLD:#}")
    }

    fn erase(&self) -> &'static str {
        if self.live { ERASE_LINE } else { "" }
    }
}
