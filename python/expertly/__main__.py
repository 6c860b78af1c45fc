from expertly.cli import main

main()
