// Each .chart holds its figure as JSON.
for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
  Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
}
