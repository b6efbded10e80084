from picoverl.cli.commands import main

main()
