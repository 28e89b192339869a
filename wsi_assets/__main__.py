from wsi_assets.cli.main import main

main()
