// Builds what the page shows. Names from the data only ever become text nodes.

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const placed = ([x, y, width, height]) => ({ x, y, width, height });

// `zoom` enlarges the middle.
export function drawShot(svg, nucleus, name, zoom = 1) {
  const shot = nucleus[name];
  svg.replaceChildren();
  if (!shot) return svg;
  const [x, y, width, height] = shot.box;
  const trim = (1 - 1 / zoom) / 2;
  svg.setAttribute("viewBox", [x + trim * width, y + trim * height, width / zoom, height / zoom].join(" "));
  svg.append(shape("image", { href: shot.picture, preserveAspectRatio: "none", ...placed(shot.box) }));
  if (name === "map") {
    const [[cx, cy]] = nucleus.outline;
    svg.append(shape("circle", { class: "mark", cx, cy, r: Math.max(...shot.box.slice(2)) / 25 }));
  } else {
    svg.append(shape("polygon", { class: "mark", points: nucleus.outline.join(" ") }));
  }
  if (name === "around") svg.append(shape("rect", { class: "mark", ...placed(nucleus.close.box) }));
  return svg;
}

function modelRow({ name, shares }) {
  const cells = shares.map((share) => {
    const cell = element("td", share === Math.max(...shares) ? "top" : "", `${Math.round(100 * share)}%`);
    cell.style.background = `rgb(20 96 159 / ${0.3 * share})`;
    return cell;
  });
  return element("tr", "", element("th", "", name), ...cells);
}

function scale({ name, value, cuts }) {
  const end = Math.max(1.3 * cuts.at(-1), value);
  const at = (mark, place) => Object.assign(mark, { style: `left: ${(100 * place) / end}%` });
  const marks = [...cuts.map((cut) => at(element("span", "", cut), cut)), at(element("i"), value)];
  const reading = element("p", "fact", name.replace("_", " ").replace("dab", "DAB"), element("b", "", value.toFixed(3)));
  return element("div", "", reading, element("div", "scale", ...marks));
}

export function evidenceOf({ classes, models, majority, scales }) {
  if (scales) return scales.map(scale);
  const votes = `Panel, ${majority.votes} of ${majority.of}`;
  const heading = element("tr", "", ...["", ...classes].map((name) => element("th", "", name)));
  return [element("p", "fact", votes, element("b", "", majority.label)), element("table", "", heading, ...models.map(modelRow))];
}
