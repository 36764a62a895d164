from seewell.cli.app import main

main()
