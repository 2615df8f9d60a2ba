from warmroute_cli.main import main

main(prog_name="warmroute")
