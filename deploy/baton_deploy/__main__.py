from baton_deploy.cli import main

main(prog_name="baton")
