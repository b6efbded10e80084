from picoverl.cli import main

main()
