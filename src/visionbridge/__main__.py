from visionbridge.cli.app import main

main()
