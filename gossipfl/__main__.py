from gossipfl.cli.entry import main

main()
