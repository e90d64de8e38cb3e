//! The report as an SVG picture, with a panel for each gate that was run.

use crate::report::{Bound, Gate, Report, Row, Tail};

const WIDTH: f64 = 960.0;
/// Where the drawing area of every panel starts and ends.
const LEFT: f64 = 290.0;
const RIGHT: f64 = 790.0;
const ROW: f64 = 17.0;
const COLOURS: [&str; 4] = ["#6b7280", "#1d63c4", "#c2410c", "#0f8a6a"];
const BAND: &str = "#dcefe3";

#[derive(Default)]
struct Canvas {
    body: String,
    /// The top of what is still empty.
    y: f64,
}

impl Canvas {
    fn text(&mut self, (x, y): (f64, f64), anchor: &str, style: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ");
        self.body += &format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' {style}>{text}</text>\n");
    }

    fn line(&mut self, points: impl IntoIterator<Item = (f64, f64)>, colour: &str, width: f64) {
        let points: String = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        self.body +=
            &format!("<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='{width}'/>\n");
    }

    fn title(&mut self, title: &str) {
        self.text((16.0, self.y + 30.0), "start", "font-size='14' font-weight='bold'", title);
        self.y += 42.0;
    }

    /// A dot for each row's percentage, on an axis from `-reach` to `reach`. What its bound allows is shaded.
    fn deviations(&mut self, title: &str, rows: Vec<&Row>, reach: f64) {
        if rows.is_empty() {
            return;
        }
        self.title(title);
        let x = |value: f64| LEFT + (RIGHT - LEFT) * (value.clamp(-reach, reach) / reach + 1.0) / 2.0;
        let (top, bottom) = (self.y, self.y + ROW * rows.len() as f64);
        let middles = (0..).map(|index| top + ROW * (f64::from(index) + 0.5));
        for (row, y) in rows.iter().zip(middles.clone()) {
            let (from, to) = match row.bound {
                Bound::Within(most) => (-most, most),
                Bound::AtLeast(least) => (least, reach),
                Bound::AtMost(most) => (-reach, most),
                Bound::None => (0.0, 0.0),
            };
            self.line([(x(from), y), (x(to), y)], BAND, ROW);
        }
        for tick in [-1.0, -0.5, 0.0, 0.5, 1.0].map(|part| part * reach) {
            self.line([(x(tick), top), (x(tick), bottom)], "#b8bec7", 0.6);
            self.text((x(tick), bottom + 14.0), "middle", "", &format!("{tick} %"));
        }
        for (row, y) in rows.iter().zip(middles) {
            let colour = COLOURS[if row.held == Some(false) { 2 } else { 1 }];
            self.body += &format!("<circle cx='{:.1}' cy='{y:.1}' r='4' fill='{colour}'/>\n", x(row.value));
            self.text((LEFT - 10.0, y + 4.0), "end", "", &row.case);
            self.text((RIGHT + 66.0, y + 4.0), "end", "", &format!("{:+.2} %", row.value));
        }
        self.y = bottom + 18.0;
    }

    /// Latency against percentile, both on logarithmic axes.
    fn tails(&mut self, tails: &[Tail]) {
        if tails.is_empty() {
            return;
        }
        self.title(
            "Isolation: a 4 KiB reader's latency beside 1 MiB writes at depth 64, on the modelled drive",
        );
        let (top, height) = (self.y, 260.0);
        let x = |quantile: f64| LEFT - (RIGHT - LEFT) * (1.0 - quantile).log10() / 3.0;
        let y = |micros: f64| top + height * (1.0 - (micros.clamp(70.0, 70e3) / 70.0).log10() / 3.0);
        for (quantile, label) in [(0.0, "least"), (0.5, "p50"), (0.9, "p90"), (0.99, "p99"), (0.999, "p99.9")]
        {
            self.line([(x(quantile), top), (x(quantile), top + height)], "#b8bec7", 0.6);
            self.text((x(quantile), top + height + 14.0), "middle", "", label);
        }
        for (micros, label) in
            [(100.0, "100 µs"), (200.0, "200 µs"), (1e3, "1 ms"), (1e4, "10 ms"), (5e4, "50 ms")]
        {
            self.line([(LEFT, y(micros)), (RIGHT, y(micros))], "#b8bec7", 0.6);
            self.text((LEFT - 10.0, y(micros) + 4.0), "end", "", label);
        }
        let mut ends = Vec::new();
        for (tail, colour) in tails.iter().zip(COLOURS) {
            self.line(tail.points.iter().map(|(quantile, micros)| (x(*quantile), y(*micros))), colour, 2.0);
            ends.extend(tail.points.last().map(|(_, micros)| (y(*micros), colour, &tail.case)));
        }
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut free_from = top;
        for (end, colour, case) in ends {
            free_from = free_from.max(end + 4.0);
            self.text((RIGHT + 8.0, free_from), "start", &format!("fill='{colour}'"), case);
            free_from += 14.0;
        }
        self.y = top + height + 18.0;
    }
}

pub fn svg(report: &Report) -> String {
    let percentages = |gate| report.rows.iter().filter(|row| row.gate == gate && row.unit == "%").collect();
    let mut canvas = Canvas::default();
    canvas.tails(&report.tails);
    canvas.deviations(
        "Limits: the rate over 10 s against the limit (queues x depth)",
        percentages(Gate::Limits),
        2.0,
    );
    canvas.deviations(
        "Shares: the rate against the weight's share, the reservation or the capacity",
        percentages(Gate::Shares),
        10.0,
    );
    canvas.deviations("Scale: total IOPS against one tenant's", percentages(Gate::Scale), 30.0);
    let note = format!("Shaded: what the gate allows. {}", report.machine);
    canvas.text((16.0, canvas.y + 24.0), "start", &format!("fill='{}' font-size='11'", COLOURS[0]), &note);
    let (body, height) = (canvas.body, canvas.y + 40.0);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' viewBox='0 0 {WIDTH} {height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
