//! Collects a benchmark's figures, compares them with their targets, and prints them as Markdown.

use std::path::Path;

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");
const PAGES: [&str; 2] = ["performance.md", "benchmarks.md"];

/// The results of one benchmark.
#[derive(Default)]
pub struct Report {
    /// The rows of the table. The first row is its heading.
    rows: Vec<Vec<String>>,
    verdicts: Vec<Verdict>,
    /// A sentence about a condition that makes these figures differ from the usual ones.
    pub notice: Option<&'static str>,
    /// An SVG image, which [`Report::write`] saves as `docs/performance.svg`.
    pub chart: Option<String>,
}

/// One figure, compared with its target.
struct Verdict {
    /// A Markdown list item.
    line: String,
    is_met: bool,
}

impl Report {
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        self.rows.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }

    /// Records a figure that must not exceed `target`.
    pub fn at_most(&mut self, label: &str, figure: f64, target: f64) {
        self.add_verdict(label, figure, "at most", target, figure <= target);
    }

    /// Records a figure that must reach `target`.
    pub fn at_least(&mut self, label: &str, figure: f64, target: f64) {
        self.add_verdict(label, figure, "at least", target, figure >= target);
    }

    fn add_verdict(&mut self, label: &str, figure: f64, bound: &str, target: f64, is_met: bool) {
        let result = if is_met { "met" } else { "**missed**" };
        let line = format!("- {label}: {}. Target: {bound} {}, {result}.\n", short(figure), short(target));
        self.verdicts.push(Verdict { line, is_met });
    }

    /// Whether any figure missed its target.
    pub fn has_miss(&self) -> bool {
        self.verdicts.iter().any(|verdict| !verdict.is_met)
    }

    /// The table, if there is one, followed by the list of verdicts.
    pub fn markdown(&self) -> String {
        let mut lines: Vec<_> =
            self.rows.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
        if let Some(heading) = self.rows.first() {
            lines.insert(1, format!("|{}\n", "---|".repeat(heading.len())));
            lines.push("\n".into());
        }
        lines.extend(self.verdicts.iter().map(|verdict| verdict.line.clone()));
        lines.extend(self.notice.map(|notice| format!("\n{notice}\n")));
        lines.concat()
    }

    /// Replaces the text between `<!-- bench NAME -->` and `<!-- end -->` on the page that has them.
    pub fn write(&self, name: &str) {
        let marker = format!("<!-- bench {name} -->\n");
        let pages = PAGES.map(|name| Path::new(DOCS).join(name));
        let read = |path| std::fs::read_to_string(path).unwrap();
        let path = pages.iter().find(|path| read(*path).contains(&marker)).expect("a page with the marker");
        let page = read(path);
        let (before, rest) = page.split_once(&marker).unwrap();
        let after = &rest[rest.find("<!-- end -->").expect("the closing marker")..];
        std::fs::write(path, format!("{before}{marker}\n{}\n{after}", self.markdown())).unwrap();
        if let Some(chart) = &self.chart {
            std::fs::write(Path::new(DOCS).join("performance.svg"), chart).unwrap();
        }
    }
}

/// Formats a figure with three significant digits and no trailing zeros, such as `0.296`, `7.9` or `108`.
///
/// All digits before the decimal point are kept, and at most four after it.
pub fn short(figure: f64) -> String {
    let decimals = (2.0 - figure.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    let text = format!("{figure:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// Repeated measurements of one quantity.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    /// The measurement nearest to a quantile. A `share` of 0 gives the lowest, and 1 the highest.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Formats the median with the lowest and highest measurements, such as `6.15 (6.08–7.9)`.
    pub fn spread(&self) -> String {
        let [median, lowest, highest] = [0.5, 0.0, 1.0].map(|share| short(self.quantile(share)));
        if lowest == highest { median } else { format!("{median} ({lowest}–{highest})") }
    }
}

/// The number of rounds to run: `usual`, unless the environment variable `BENCH_ROUNDS` is set.
pub fn rounds(usual: usize) -> usize {
    std::env::var("BENCH_ROUNDS").map_or(usual, |rounds| rounds.parse().expect("BENCH_ROUNDS"))
}
