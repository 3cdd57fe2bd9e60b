from gossipfl.cli.main import main

main()
