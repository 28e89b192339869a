// The axes are level-0 pixels of the slide, with y downward.
const viewer = document.getElementById("viewer");
const opacity = document.getElementById("opacity");
const [x, y, width, height] = viewer.dataset.box.split(",").map(Number);
const side = Number(viewer.dataset.side);
const layer = (source) => ({ source, x, y, sizex: width, sizey: height, xref: "x", yref: "y", sizing: "stretch", layer: "below" });

function drawScaleBar() {
  const [left, right] = viewer.layout.xaxis.range;
  const micronsPerPixel = ((right - left) * viewer.dataset.mpp) / viewer.clientWidth;
  const power = 10 ** Math.floor(Math.log10(160 * micronsPerPixel));
  const microns = power * [5, 2, 1].find((step) => step * power <= 160 * micronsPerPixel);
  const bar = document.getElementById("scale");
  bar.style.width = `${microns / micronsPerPixel}px`;
  bar.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${Number(microns.toPrecision(1))} µm`;
}

// The patch's own pixels cover the overview and the map, and are never shown smaller than they are.
function showPatch(source, left, top) {
  const down = Math.min(1.25 * side, viewer.clientHeight) / 2;
  const across = (down * viewer.clientWidth) / viewer.clientHeight;
  Plotly.relayout(viewer, {
    "xaxis.range": [left + side / 2 - across, left + side / 2 + across],
    "yaxis.range": [top + side / 2 + down, top + side / 2 - down],
    images: [...viewer.layout.images.slice(0, 2), { ...layer(source), x: left, y: top, sizex: side, sizey: side, layer: "above" }],
    shapes: [{ type: "rect", x0: left, y0: top, x1: left + side, y1: top + side, line: { color: "#000", width: 3 } }],
  });
  viewer.scrollIntoView({ block: "nearest" });
}

const layout = {
  images: [layer(viewer.dataset.tissue), { ...layer(viewer.dataset.overlay), layer: "above", opacity: Number(opacity.value) }],
  xaxis: { visible: false, range: [x, x + width] },
  yaxis: { visible: false, range: [y + height, y], scaleanchor: "x" },
  margin: { t: 0, r: 0, b: 0, l: 0 },
  dragmode: "pan",
  plot_bgcolor: "#f3f3f4",
};
Plotly.newPlot(viewer, [], layout, { scrollZoom: true, responsive: true, displayModeBar: false, doubleClick: "reset", showTips: false }).then(() => {
  drawScaleBar();
  viewer.on("plotly_relayout", drawScaleBar);
});
// Plotly knows no pinch, and would pan by the first finger. What lay between the two fingers stays between them.
let pinched = null;
function pinch(event) {
  if (event.touches.length !== 2) return void (pinched = null);
  event.preventDefault();
  event.stopPropagation();
  const [one, other] = event.touches, box = viewer.getBoundingClientRect();
  const apart = Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY) || 1;
  const shares = [((one.clientX + other.clientX) / 2 - box.left) / box.width, (box.bottom - (one.clientY + other.clientY) / 2) / box.height];
  pinched ??= { apart, shares, ranges: [[...viewer.layout.xaxis.range], [...viewer.layout.yaxis.range]] };
  const [across, up] = pinched.ranges.map(([from, to], axis) => {
    const held = from + (to - from) * pinched.shares[axis], span = ((to - from) * pinched.apart) / apart;
    return [held - span * shares[axis], held + span * (1 - shares[axis])];
  });
  Plotly.relayout(viewer, { "xaxis.range": across, "yaxis.range": up });
}
for (const kind of ["touchstart", "touchmove", "touchend"]) viewer.addEventListener(kind, pinch, { capture: true, passive: false });

opacity.addEventListener("input", () => Plotly.relayout(viewer, { "images[1].opacity": Number(opacity.value) }));
for (const patch of document.querySelectorAll(".patches button")) {
  patch.addEventListener("click", () => showPatch(patch.querySelector("img").src, Number(patch.dataset.x), Number(patch.dataset.y)));
}
