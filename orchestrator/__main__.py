from orchestrator._cli.main import main

main()
