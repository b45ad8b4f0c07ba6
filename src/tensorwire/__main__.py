from tensorwire._cli import main

main()
