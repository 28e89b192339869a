// A cohort's map, coloured by the column that the reader chooses. It uses `template`, `asText` and `wrapped` of charts.js.
function coloured({ slide_id, x, y }, { values = [], numbers, styles = [] }) {
  const size = x.length < 200 ? 9 : 6;
  const trace = (name, marker, isOwn) => {
    const own = (column) => column.filter((_, at) => isOwn(at));
    const hovertext = own(slide_id.map((id, at) => (values[at] ? `${id}: ${values[at]}` : id)));
    const color = marker.color ?? own(numbers);
    return { mode: "markers", name: wrapped(name), x: own(x), y: own(y), hovertext, hoverinfo: "text", marker: { size, ...marker, color } };
  };
  const isShown = (at) => (numbers ? numbers[at] !== null : styles.some(([name]) => name === values[at]));
  const rest = trace(values.some((value, at) => value && !isShown(at)) ? "others" : "no value", { color: "#b9bdc6" }, (at) => !isShown(at));
  if (numbers) return [rest, { ...trace("", { colorscale: "Viridis", showscale: true }, isShown), showlegend: false }];
  return [rest, ...styles.map(([name, marker]) => trace(name, marker, (at) => values[at] === name))];
}

for (const section of document.querySelectorAll(".map")) {
  const map = JSON.parse(section.querySelector("script").textContent, asText), choice = section.querySelector("select");
  const draw = () => {
    const data = [...coloured(map, map.colourings[choice.selectedIndex][1]), ...map.data];
    Plotly.react(section.querySelector(".points"), data, { ...map.layout, template }, { responsive: true, displayModeBar: false });
  };
  choice.addEventListener("change", draw);
  draw();
}
