from tensorwire._tools.cli import main

main()
