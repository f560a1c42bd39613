from klrepro.cli import main

main()
