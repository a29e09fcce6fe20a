// Runs a model on feeds of JSON tensors with either onnxruntime package. In Node: node run.js MODEL < FEEDS
async function runAll(ort, model, feeds) {
  const session = await ort.InferenceSession.create(model, { logSeverityLevel: 3 });
  const results = [];
  for (const feed of feeds) {
    const tensors = Object.entries(feed).map(([name, x]) => [name, new ort.Tensor(x.type, x.data, x.dims)]);
    const outputs = Object.entries(await session.run(Object.fromEntries(tensors)));
    results.push(Object.fromEntries(outputs.map(([name, x]) => [name, { data: [...x.data], dims: x.dims }])));
  }
  return results;
}

if (typeof require === "function") {
  const feeds = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
  runAll(require("onnxruntime-node"), process.argv[2], feeds).then((results) => console.log(JSON.stringify(results)));
}
