from rackbook.cli import main

main()
