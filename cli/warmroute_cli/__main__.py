from warmroute_cli.main import main

if __name__ == "__main__":  # and not a worker of `simulate`
    main(prog_name="warmroute")
