//! Draws bar charts side by side, as SVG. The charts are too simple to need a plotting library.

use crate::report::{Sample, short};

const LABEL_WIDTH: usize = 150;
const PANEL_WIDTH: usize = 230;
const LONGEST_BAR: f64 = 165.0;
const ROW_HEIGHT: usize = 28;

/// Draws one chart for each panel. A panel is a title, and one sample for each of `names`.
///
/// A bar shows the sample's median. The line on it runs from the lowest result to the highest.
pub fn bars(names: &[&str], panels: &[(&str, Vec<&Sample>)]) -> String {
    let width = LABEL_WIDTH + PANEL_WIDTH * panels.len();
    let height = ROW_HEIGHT * (names.len() + 1) + 14;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    let baseline = |row: usize| 22 + ROW_HEIGHT * (row + 1);
    for (row, name) in names.iter().enumerate() {
        svg += &format!("<text x='10' y='{}'>{name}</text>\n", baseline(row));
    }
    for (column, (title, samples)) in panels.iter().enumerate() {
        let left = (LABEL_WIDTH + PANEL_WIDTH * column) as f64;
        let largest = samples.iter().map(|sample| sample.quantile(1.0)).fold(f64::MIN_POSITIVE, f64::max);
        let scale = LONGEST_BAR / largest;
        svg += &format!("<text x='{left}' y='22' font-weight='bold'>{title}</text>\n");
        for (row, (sample, name)) in samples.iter().zip(names).enumerate() {
            let y = baseline(row);
            let colour = if name.starts_with("Outfall") { "#1f78b4" } else { "#b0b0b0" };
            let [least, most] = [0.0, 1.0].map(|share| left + sample.quantile(share) * scale);
            svg += &format!(
                "<rect x='{left}' y='{}' width='{:.1}' height='18' fill='{colour}'/><path d='M{least:.1} {}H{most:.1}' stroke='black'/>\
                 <text x='{:.1}' y='{y}'>{}</text>\n",
                y - 14,
                sample.median() * scale,
                y - 5,
                most + 5.0,
                short(sample.median())
            );
        }
    }
    svg + "</svg>\n"
}
