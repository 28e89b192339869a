// Each .chart holds its figure as JSON. None can be dragged or zoomed, so that a swipe across one scrolls the page.
const axis = { automargin: true, zeroline: false, fixedrange: true, title: { standoff: 6 } };
const template = {
  data: { scatter: [{ cliponaxis: false }] },
  layout: {
    xaxis: axis,
    yaxis: axis,
    margin: { t: 10, r: 15, b: 45, l: 55 },
    font: { family: "system-ui" },
    legend: { orientation: "h", yanchor: "bottom", y: 1.02 },
    showlegend: true,
    dragmode: false,
  },
};
// Plotly reads markup in text. A figure holds none of ours, and a name in it may look like some.
const asText = (_, value) => (typeof value === "string" ? value.replaceAll("&", "&amp;").replaceAll("<", "&lt;") : value);
for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent, asText);
  const height = Math.max(layout.height ?? 0, 340);
  Plotly.newPlot(chart, data, { ...layout, template, height }, { responsive: true, displayModeBar: false });
}
