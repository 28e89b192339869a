# For `dagster dev` in this checkout. WSI_ASSETS_STUDY names the study; see definitions.py.
load_from:
  - python_file:
      relative_path: definitions.py
      location_name: wsi_assets
