//! An input as a list of steps. Markers part them, so a mutation of one step leaves the others whole.

/// Followed by [`NEXT_STEP`], by zero for itself, or by a number of [`RUN`]s of zeros.
const ESCAPE: u8 = 0xfd;
const NEXT_STEP: u8 = 0xff;
const RUN: usize = 16;
/// Zeros beside other bytes are spelled out, where a mutation can reach them.
const MARGIN: usize = 32;
const MAX_STEPS: usize = 128;
const MAX_STEP_BYTES: usize = 160 << 10;

#[derive(Clone)]
pub struct Step {
    /// Each target gives it a meaning.
    pub tag: u8,
    pub bytes: Vec<u8>,
}

impl Step {
    pub fn new(tag: u8, bytes: impl Into<Vec<u8>>) -> Self {
        Self { tag, bytes: bytes.into() }
    }

    /// Flips the bits of `original` that are set in the step.
    pub fn flip(&self, original: &mut [u8]) {
        original.iter_mut().zip(&self.bytes).for_each(|(byte, mask)| *byte ^= mask);
    }
}

/// The first byte chooses the target's settings.
pub fn decode(input: &[u8]) -> (u8, Vec<Step>) {
    let mut input = input.iter().copied();
    let settings = input.next().unwrap_or(0);
    let mut steps = Vec::<Step>::new();
    while let Some(byte) = input.next() {
        match ((byte == ESCAPE).then(|| input.next().unwrap_or(0)), steps.last_mut()) {
            (Some(NEXT_STEP), _) => steps.push(Step::new(input.next().unwrap_or(0), [])),
            (None | Some(0), Some(step)) => step.bytes.push(byte),
            (Some(runs), Some(Step { bytes, .. })) if bytes.len() < MAX_STEP_BYTES => {
                bytes.resize(bytes.len() + usize::from(runs) * RUN, 0)
            }
            _ => {}
        }
    }
    steps.truncate(MAX_STEPS);
    (settings, steps)
}

pub fn encode(settings: u8, steps: impl IntoIterator<Item = Step>) -> Vec<u8> {
    let mut input = vec![settings];
    for Step { tag, bytes } in steps {
        input.extend([ESCAPE, NEXT_STEP, tag]);
        for alike in bytes.chunk_by(|left, right| (*left, *right) == (0, 0)) {
            let runs = alike.len().saturating_sub(2 * MARGIN) / RUN;
            let (head, tail) = alike[runs * RUN..].split_at((alike.len() - runs * RUN) / 2);
            input.extend(head);
            for done in (0..runs).step_by(usize::from(NEXT_STEP - 1)) {
                input.extend([ESCAPE, (runs - done).min(usize::from(NEXT_STEP - 1)) as u8]);
            }
            input.extend(tail);
            input.extend((alike == [ESCAPE]).then_some(0));
        }
    }
    input
}
