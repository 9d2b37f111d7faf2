"use strict";
const [controls, search, flagged, found, tree] = ["controls", "search", "flagged", "found", "tree"]
  .map((id) => document.getElementById(id));

// Opening the branches of more matches than this would stall the typing.
const MAX_OPENED = 500;

const leaves = Array.from(tree.querySelectorAll(".leaf"), (row) => {
  const flags = Array.from(row.querySelectorAll("em"), (flag) => flag.textContent);
  const words = [row.querySelector("bdi").title, row.children[1].textContent, ...flags];
  return { row, isFlagged: flags.length > 0, text: words.join(" ").toLowerCase() };
});
const branches = Array.from(tree.querySelectorAll("details"), (node) => ({ node, wasOpen: false }));
let wasFiltered = false;

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const isFiltered = words.length > 0 || flagged.checked;
  const holders = new Set();
  let count = 0;
  for (const { row, isFlagged, text } of leaves) {
    row.hidden = (flagged.checked && !isFlagged) || !words.every((word) => text.includes(word));
    if (row.hidden) continue;
    count += 1;
    for (let node = row.parentNode; node !== tree; node = node.parentNode) holders.add(node);
  }
  for (const branch of branches) {
    if (!wasFiltered) branch.wasOpen = branch.node.open;
    branch.node.hidden = !holders.has(branch.node);
    branch.node.open = (isFiltered && count <= MAX_OPENED) || branch.wasOpen;
  }
  wasFiltered = isFiltered;
  const [part, whole] = [count, leaves.length].map((number) => number.toLocaleString("en"));
  found.value = isFiltered ? `${part} of ${whole}` : "";
}

search.addEventListener("input", filter);
flagged.addEventListener("change", filter);
controls.hidden = false;
