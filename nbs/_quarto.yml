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
          - tutorials/tables.ipynb
          - tutorials/video.ipynb
          - tutorials/pretrained.ipynb
          - tutorials/sparse.ipynb
          - tutorials/forgetting.ipynb
          - tutorials/trees.ipynb
          - tutorials/any_tree.ipynb
      - combining.ipynb
      - benchmarks.ipynb
      - gpu.md
      - section: Ensembles
        contents:
          - api/ensemble/learner.ipynb
          - api/ensemble/module.ipynb
          - api/ensemble/training/loss.ipynb
          - api/ensemble/data.ipynb
          - api/ensemble/callback.ipynb
          - api/ensemble/results.ipynb
          - api/ensemble/folds.ipynb
          - api/ensemble/selection.ipynb
          - api/ensemble/racing.ipynb
          - api/ensemble/plain.ipynb
          - api/ensemble/plots.ipynb
          - api/ensemble/averaging.ipynb
          - api/averaging/trajectory.ipynb
          - api/ensemble/snapshots.ipynb
          - api/ensemble/ranks.ipynb
          - api/ensemble/muon.ipynb
      - section: Tables
        contents:
          - api/tabular/learner.ipynb
          - api/tabular/estimators.ipynb
          - api/tabular/importance.ipynb
      - section: Stochastic backpropagation
        contents:
          - api/sbp/callback.ipynb
          - api/sbp/context.ipynb
          - api/sbp/sites.ipynb
          - api/sbp/samplers.ipynb
          - api/sbp/report.ipynb
          - api/sbp/plots.ipynb
      - section: Video files
        contents:
          - api/video/data.ipynb
          - api/video/loader.ipynb
      - section: Sparse layers and training
        contents:
          - api/sparse/layers.ipynb
          - api/sparse/convert.ipynb
          - api/sparse/more_layers.ipynb
          - api/sparse/saving/files.ipynb
          - api/sparse/saving/onnx.ipynb
          - api/sparse/saving/checkpoints.ipynb
          - api/pruning/scores.ipynb
          - api/pruning/prune.ipynb
          - api/pruning/callback.ipynb
          - api/pruning/distillation/callback.ipynb
          - api/pruning/analysis/tradeoff.ipynb
          - api/pruning/rewiring.ipynb
          - api/pruning/subsets.ipynb
          - api/sparse/patches.ipynb
          - api/pruning/merging.ipynb
          - api/pruning/neurons.ipynb
          - api/pruning/penalty.ipynb
          - api/pruning/analysis/statistics.ipynb
          - api/pruning/analysis/plots.ipynb
          - api/pruning/analysis/separation.ipynb
      - section: Trees
        contents:
          - api/tree/tree.ipynb
          - api/tree/files/formats.ipynb
          - api/tree/files/sst.ipynb
          - api/tree/loading/data.ipynb
          - api/tree/learner.ipynb
          - api/tree/inference.ipynb
          - api/tree/network/cells.ipynb
          - api/tree/network/leaves.ipynb
          - api/tree/network/model.ipynb
          - api/tree/files/vectors.ipynb
          - api/tree/metrics.ipynb
          - api/tree/optimizer.ipynb
          - api/tree/callback.ipynb
          - api/tree/loading/loader.ipynb
          - api/tree/loading/batch.ipynb
          - api/tree/plots.ipynb
      - section: More
        contents:
          - api/dropout.ipynb
          - api/distributed/context.ipynb
          - api/core/weights.ipynb
          - api/core/memory.ipynb
          - api/demo/command.ipynb
          - api/all.ipynb
      - architecture.ipynb
      - contributing.ipynb

metadata-files: [nbdev.yml]
filters: [links.lua, signatures.lua]
