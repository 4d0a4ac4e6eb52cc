project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    tbl-colwidths: false
    grid:
      body-width: 1100px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - choosing.ipynb
      - section: Tutorials
        contents:
          - tutorials/ensembles.ipynb
          - tutorials/video.ipynb
          - tutorials/sparse.ipynb
          - tutorials/forgetting.ipynb
          - tutorials/trees.ipynb
      - combining.ipynb
      - benchmarks.ipynb
      - section: Ensembles
        contents:
          - api/ensemble/learner.ipynb
          - api/ensemble/module.ipynb
          - api/ensemble/loss.ipynb
          - api/ensemble/data.ipynb
          - api/ensemble/callback.ipynb
          - api/ensemble/results.ipynb
          - api/ensemble/plain.ipynb
          - api/ensemble/plots.ipynb
          - api/ensemble/averaging.ipynb
          - api/ensemble/trajectory.ipynb
          - api/ensemble/snapshots.ipynb
          - api/ensemble/ranks.ipynb
      - section: Stochastic backpropagation
        contents:
          - api/sbp/callback.ipynb
          - api/sbp/context.ipynb
          - api/sbp/sites.ipynb
          - api/sbp/layouts.ipynb
          - api/sbp/samplers.ipynb
          - api/sbp/tokens.ipynb
          - api/sbp/report.ipynb
          - api/sbp/plots.ipynb
      - section: Sparse layers and training
        contents:
          - api/sparse/layers.ipynb
          - api/sparse/convert.ipynb
          - api/sparse/scores.ipynb
          - api/sparse/pruning.ipynb
          - api/sparse/prune_callback.ipynb
          - api/sparse/rewiring.ipynb
          - api/sparse/subsets.ipynb
          - api/sparse/patches.ipynb
          - api/sparse/merging.ipynb
          - api/sparse/neurons.ipynb
          - api/sparse/penalty.ipynb
          - api/sparse/analysis.ipynb
          - api/sparse/plots.ipynb
          - api/sparse/separation.ipynb
      - section: Trees
        contents:
          - api/tree/tree.ipynb
          - api/tree/formats.ipynb
          - api/tree/sst.ipynb
          - api/tree/data.ipynb
          - api/tree/learner.ipynb
          - api/tree/cells.ipynb
          - api/tree/model.ipynb
          - api/tree/vectors.ipynb
          - api/tree/metrics.ipynb
          - api/tree/optimizer.ipynb
          - api/tree/callback.ipynb
          - api/tree/batch.ipynb
          - api/tree/loader.ipynb
          - api/tree/plots.ipynb
      - section: More
        contents:
          - api/dropout.ipynb
          - api/distributed.ipynb
          - api/memory.ipynb
          - api/demo/command.ipynb
          - api/all.ipynb
      - contributing.ipynb

metadata-files: [nbdev.yml]
filters: [links.lua]
