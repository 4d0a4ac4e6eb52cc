project:
  output-dir: _docs

website:
  title: "fastsparana"
  site-url: "/"
  description: "Plug-ins that make fastai training cheaper: ensembles, stochastic backpropagation, sparse layers and tree batching"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
