// Thumbnails that open large when clicked, with or without a box drawn on them, and strips of a video's frames.

// `box` is left, top, right and bottom, as fractions of the picture.
function picture(jpeg, alt, box) {
  const node = button("picture marked", () => enlarge(jpeg, alt, box), ...markedImage(jpeg, alt, box));
  return Object.assign(node, { title: `${alt}. Click to enlarge.` });
}

function markedImage(jpeg, alt, box) {
  const image = Object.assign(new Image(), { src: `data:image/jpeg;base64,${jpeg}`, alt });
  image.onload = () => image.style.setProperty("--shape", image.naturalWidth / image.naturalHeight);
  if (!box) return [image];
  const [left, top, right, bottom] = box.map((edge) => 100 * edge);
  return [image, Object.assign(element("span", "box"), { style: `inset: ${top}% ${100 - right}% ${100 - bottom}% ${left}%` })];
}

function enlarge(jpeg, alt, box) {
  const viewer = document.getElementById("viewer");
  const [image, ...outline] = markedImage(jpeg, alt, box);
  image.addEventListener("load", () => {
    viewer.querySelector(".muted").textContent =
      `${alt}. The report keeps a copy of ${image.naturalWidth}×${image.naturalHeight} pixels; the model may have seen more detail.`;
  });
  viewer.querySelector(".marked").replaceChildren(image, ...outline);
  viewer.onclick = () => viewer.close();
  viewer.showModal();
}

function strip({ thumbnails, times, frame_count }) {
  const frames = thumbnails.map((jpeg, index) =>
    element("div", "muted", picture(jpeg, `The frame at ${times[index]} s`), `${times[index]} s`),
  );
  const shown = thumbnails.length < frame_count ? `${thumbnails.length} of the` : "the";
  return element("figure", "strip",
    element("div", "frames", ...frames),
    element("figcaption", "muted", `Video: ${shown} ${counted(frame_count, "frame")} that the model saw`),
  );
}
