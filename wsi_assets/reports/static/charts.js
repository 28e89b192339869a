// Each .chart holds its figure as JSON. None can be dragged or zoomed, so that a swipe across one scrolls the page.
const axis = { automargin: true, zeroline: false, fixedrange: true, title: { standoff: 6 } };
const template = {
  data: { scatter: [{ cliponaxis: false }] },
  layout: {
    xaxis: axis,
    yaxis: axis,
    margin: { t: 10, r: 15, b: 45, l: 55 },
    font: { family: "system-ui" },
    legend: { orientation: "h", yanchor: "bottom", y: 1.02, maxheight: 600 },
    showlegend: true,
    dragmode: false,
  },
};
// Plotly reads markup in text. A figure holds none of ours, and a name in it may look like some.
const asText = (_, value) => (typeof value === "string" ? value.replaceAll("&", "&amp;").replaceAll("<", "&lt;") : value);
// Nor does it wrap text, and a long name would push the plot aside. A line ends at a space, where there is one.
function wrapped(text, letters = 36) {
  const letter = "(?:&\\w+;|[^&])";
  return text.match(new RegExp(`${letter}{1,${letters}}(?:\\s|$)|${letter}{1,${letters}}`, "gu"))?.join("<br>") ?? "";
}
const linesOf = (texts) => texts.map((text) => text.split("<br>").length);

// Wrap an axis's title and categories, and return the lines of the longest category.
function wrapAxis(axis, letters) {
  axis.title.text = wrapped(axis.title.text, 44);
  if (!axis.categoryarray?.some((name) => name.length > letters)) return 1;
  Object.assign(axis, { tickvals: axis.categoryarray, ticktext: axis.categoryarray.map((name) => wrapped(name, letters)) });
  return Math.max(...linesOf(axis.ticktext));
}

const LINE_PX = 16;
for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent, asText);
  const named = data.filter((trace) => trace.showlegend && trace.name.length > 36);
  for (const trace of named) trace.name = wrapped(trace.name);
  const below = wrapAxis(layout.xaxis, 20), beside = wrapAxis(layout.yaxis, chart.clientWidth > 600 ? 44 : 24);
  const forCategories = beside > 1 ? 70 + (beside + 0.5) * LINE_PX * layout.yaxis.categoryarray.length : 0;
  const moreLines = linesOf(named.map(({ name }) => name)).reduce((sum, lines) => sum + lines, below - 1);
  const height = Math.max(layout.height ?? 0, forCategories, 340) + LINE_PX * moreLines;
  Plotly.newPlot(chart, data, { ...layout, template, height }, { responsive: true, displayModeBar: false });
}
